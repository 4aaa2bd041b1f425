// The choice of what groups the gallery's rows and colours the map: a column, clusters or nothing.

import { go, state } from "./address.js";
import { element, whenChanged } from "./dom.js";
import { columnName, info, valueName } from "./info.js";

const CLUSTERS = [4, 8, 16];
const selects = document.querySelectorAll("select.sort");
const chosen = () => state.by ?? ("label" in info.filters ? "column:label" : "none");

export function sorting() {
  const [, kind, value] = chosen().match(/^(\w*):?(.*)$/s);
  return { by: kind === "column" ? value : null, clusters: kind === "clusters" ? value : null, where: state.where, edited: state.edited };
}

export function shelfName(key) {
  const { by, clusters } = sorting();
  return clusters ? `Cluster ${key}` : by ? valueName(by, key) : "All cases";
}

const drawOptions = whenChanged((columns) => {
  const options = [...columns.map((one) => [`column:${one}`, columnName(one)]), ...CLUSTERS.map((count) => [`clusters:${count}`, `similarity (${count} clusters)`]), ["none", "nothing"]];
  for (const select of selects) select.replaceChildren(...options.map(([value, text]) => element("option", { value }, text)));
});

export function showSorting() {
  drawOptions(Object.keys(info.filters).filter((column) => column === "label" || info.filters[column]));
  for (const select of selects) select.value = chosen();
}

for (const select of selects) select.onchange = () => go({ by: select.value, shelf: null });
