// A case as a small picture with its label.

import { link, state, toQuery } from "./address.js";
import { routeTo } from "./api.js";
import { clamp, element } from "./dom.js";
import { classDots, className } from "./info.js";
import { tick } from "./selection.js";

const SIDE = 320;
let hasShape = false;

export const previewOf = (id) => `api/cases/${encodeURIComponent(id)}/preview`;
export const nameOf = (one) => one.name ?? `case ${one.id.slice(0, 6)}`;
export const columnsOf = (one) => Object.entries(one.columns).filter(([, value]) => value).map(([name, value]) => `${name}: ${value}`);

/** The picture of a case. For a search result it is the image that matched, with its mask if masks are switched on. */
export function pictureOf(one) {
  const mask = "similarity" in one && state.masks ? true : null, number = one.best_image ?? null;
  return mask || number !== null ? routeTo(`cases/${one.id}/image`, { mask, number, side: SIDE }) : previewOf(one.id);
}

/** The first picture gives all cards their shape, since a gallery's images mostly share one. */
function takeShape({ target }) {
  if (!hasShape) document.documentElement.style.setProperty("--shape", clamp(target.naturalWidth / target.naturalHeight, 0.8, 1.5));
  hasShape = true;
}

/** Make a case's card. Without `open`, a click on the card searches for that case's neighbours. */
export function card(one, { open = null, rank = null, lines = [], below = null, isLabelled = true } = {}) {
  const content = [
    element("img", { loading: open ? "eager" : "lazy", src: pictureOf(one), alt: "", onload: takeShape }),
    rank && element("span", { className: "rank" }, String(rank)),
    isLabelled && element("b", {}, ...classDots(one.label), className(one.label)),
    element("small", {}, nameOf(one)),
    ...lines.filter(Boolean).map((text) => element("small", { className: "wraps" }, text)),
  ];
  const properties = { className: "open", key: `open ${one.id}`, title: [nameOf(one), one.group && `group: ${one.group}`, ...columnsOf(one)].filter(Boolean).join("\n") };
  const face = open ? element("button", { ...properties, type: "button", onclick: open }, ...content) : link(() => toQuery({ case: one.id }), properties, ...content);
  return element("li", { className: "card" }, face, tick(one.id, nameOf(one)), below);
}
