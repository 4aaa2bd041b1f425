// A control for each column, a field for typed conditions, and a chip for each filter that holds.

import { go, state } from "./address.js";
import { getJson } from "./api.js";
import { button, byId, element, redraw, whenChanged } from "./dom.js";
import { info, valueName } from "./info.js";
import { reported, showError } from "./notices.js";

const bar = byId("filters");
const valuesAfter = (start) => state.where.filter((one) => one.startsWith(start)).map((one) => one.slice(start.length));
const without = (conditions) => state.where.filter((one) => !conditions.includes(one));

function filterBy(where) {
  showError(null);
  go({ where: [...new Set(where)] });
}

function choiceOf(column, value) {
  const condition = `${column}=${value}`;
  const onchange = ({ target }) => filterBy(target.checked ? [...state.where, condition] : without([condition]));
  return element("label", {}, element("input", { type: "checkbox", value: condition, key: condition, onchange }), valueName(column, value));
}

function boundOf(column, title, sign, placeholder) {
  const name = column + sign, onchange = reported(({ target }) => {
    if (target.validity.badInput) throw new Error(`Give a number, such as ${placeholder}.`);
    filterBy([...state.where.filter((one) => !one.startsWith(name)), ...(target.value ? [name + target.value] : [])]);
  });
  return element("label", {}, title, element("input", { type: "number", step: "any", name, key: name, placeholder, onchange }));
}

const drawColumns = whenChanged((filters, ranges) => {
  const open = bar.querySelector("details[open]")?.title;
  redraw(byId("columns"), Object.entries(filters).map(([column, values]) => {
    const range = Object.hasOwn(ranges, column) && ranges[column];
    if (column === "group" || !(values || range)) return null;
    const controls = range ? [boundOf(column, "From", ">=", range[0]), boundOf(column, "To", "<=", range[1])] : values.toSorted((a, b) => !a - !b).map((value) => choiceOf(column, value));
    return element("details", { name: "column", title: column, open: column === open }, element("summary", { key: `column ${column}` }, column), element("fieldset", { ariaLabel: column }, ...controls));
  }));
});

/** Each filter in words, with its conditions. Several `=` on one column are one filter. */
export function filtersInWords() {
  const equal = Object.keys(info.filters).map((column) => [column, valuesAfter(`${column}=`)]).filter(([, values]) => values.length);
  const joined = equal.map(([column, values]) => [`${column}: ${values.map((one) => valueName(column, one)).join(" or ")}`, values.map((one) => `${column}=${one}`)]);
  return [...joined, ...without(joined.flatMap(([, own]) => own)).map((one) => [one.replace(/!=|<=|>=|<|>|!?~/, (sign) => ` ${{ "~": "contains", "!~": "lacks", "!=": "≠", "<=": "≤", ">=": "≥" }[sign] ?? sign} `), [one]])];
}

export function showFilters(slot) {
  if (slot && bar.parentNode !== slot) slot.append(bar);
  bar.hidden = !slot || !(Object.keys(info.filters).length || state.where.length);
  drawColumns(info.filters, info.ranges);
  for (const details of bar.querySelectorAll("details")) {
    const inputs = [...details.querySelectorAll("input")];
    for (const input of inputs) {
      if (input.type === "checkbox") input.checked = state.where.includes(input.value);
      else input.value = valuesAfter(input.name).at(-1) ?? "";
    }
    details.classList.toggle("active", inputs.some((input) => (input.type === "checkbox" ? input.checked : input.value)));
  }
  const chip = ([words, own]) => element("li", {}, button(`${words}  ×`, { key: `chip ${words}`, ariaLabel: `Remove the filter ${words}`, onclick: () => filterBy(without(own)) }));
  redraw(byId("chips"), filtersInWords().map(chip), byId("condition"));
}

byId("typed").onsubmit = reported(async (event) => {
  event.preventDefault();
  const text = byId("condition").value.trim();
  if (!text) return;
  const { column, sign, value, matching } = await getJson("condition", { text });
  const values = matching.length ? matching : [value], chosen = valuesAfter(`${column}=`);
  // A second `=` condition on a column would widen the filter, but a user who types it expects both to hold.
  if (sign === "=" && chosen.length && !(chosen.length === 1 && values.includes(chosen[0]))) {
    throw new Error(`A filter already asks for ${column}=${chosen[0]}. Remove that first, or tick both in the list to allow either.`);
  }
  byId("condition").value = "";
  filterBy([...state.where, ...values.map((one) => column + sign + one)]);
});

document.addEventListener("click", ({ target }) => {
  const open = bar.querySelector("details[open]");
  if (open && !open.contains(target)) open.open = false;
});
bar.onkeydown = ({ key }) => {
  const open = bar.querySelector("details[open]");
  if (key === "Escape" && open) Object.assign(open, { open: false }).firstChild.focus();
};
