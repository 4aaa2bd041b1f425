// A control for each column, a field for typed conditions, and a chip for each filter that holds.

import { changing } from "./actions.js";
import { go, state } from "./address.js";
import { getJson } from "./api.js";
import { button, byId, element, isNarrow, redraw, whenChanged } from "./dom.js";
import { columnName, info, labels, valueName } from "./info.js";
import { reported, showError } from "./notices.js";

const bar = byId("filters");
// How each sign is shown. The field for typed filters takes these spellings too.
const SIGNS = { "!=": "≠", "<=": "≤", ">=": "≥", "!~": "lacks", "~": "contains" };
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

/** Nobody picks a patient or a lesion from a list of ids, but slides and videos have names. */
const isOffered = (column) => column !== "group" || ["slide", "video"].includes(info.group_noun);

/** The shortest of the filters that could be typed for this gallery, if there is one. */
function exampleFilter(filters, ranges) {
  const examples = Object.entries(filters).filter(([column]) => isOffered(column)).flatMap(([column, values]) => {
    if (!Object.hasOwn(ranges, column)) return (values ?? []).filter(Boolean).map((value) => `${columnName(column)}=${valueName(column, value)}`);
    const [low, high] = ranges[column];
    return [`${columnName(column)} ≥ ${Number(((low + high) / 2).toPrecision(1))}`];
  });
  return examples.sort((a, b) => a.length - b.length)[0];
}

const drawColumns = whenChanged((filters, ranges) => {
  const open = bar.querySelector("details[open]")?.title;
  redraw(byId("columns"), Object.entries(filters).map(([column, values]) => {
    const range = Object.hasOwn(ranges, column) && ranges[column];
    if (!isOffered(column) || !(values || range)) return null;
    const controls = range ? [boundOf(column, "From", ">=", range[0]), boundOf(column, "To", "<=", range[1])] : values.toSorted((a, b) => !a - !b).map((value) => choiceOf(column, value));
    return element("details", { name: "column", title: column, open: column === open }, element("summary", { key: `column ${column}` }, columnName(column)), element("fieldset", { ariaLabel: columnName(column) }, ...controls));
  }));
  const example = exampleFilter(filters, ranges);
  byId("condition").placeholder = example ? `${isNarrow() ? "" : "or type, "}e.g. ${example}` : "or type a filter";
});

const withClassName = (condition) => condition.replace(/^(label(?:[!<>]=|[<>]))(.*)$/s, (_, start, value) => start + valueName("label", value));

/** Each filter in words, with its conditions. Several `=` on one column are one filter. */
export function filtersInWords() {
  const equal = Object.keys(info.filters).map((column) => [column, valuesAfter(`${column}=`)]).filter(([, values]) => values.length);
  const joined = equal.map(([column, values]) => [`${columnName(column)}: ${values.map((one) => valueName(column, one)).join(" or ")}`, values.map((one) => `${column}=${one}`)]);
  return [...joined, ...without(joined.flatMap(([, own]) => own)).map((one) => [withClassName(one).replace(/!=|<=|>=|<|>|!?~/, (sign) => ` ${SIGNS[sign] ?? sign} `), [one]])];
}

/**
 * Translate a filter as the page shows it, such as "label: Melanoma or Naevus" or "age ≥ 50", into the conditions that
 * the server takes. Any other text is passed on as it is.
 */
function conditionsIn(text) {
  const isSame = (a, b) => a.trim().toLowerCase() === b.trim().toLowerCase();
  const columns = Object.keys(info.filters).sort((a, b) => b.length - a.length);
  for (const column of columns.filter((one) => isSame(text.slice(0, columnName(one).length), columnName(one)))) {
    const [, shown, value] = text.slice(columnName(column).length).match(/^\s*(:|[≠≤≥]|[!<>]?=(?![=<>!])|[<>](?![=>])|(?<=\s)(?:contains|lacks)\b)(.*)$/s) ?? [];
    if (!shown) continue;
    const sign = shown === ":" ? "=" : Object.keys(SIGNS).find((key) => SIGNS[key] === shown) ?? shown, values = info.filters[column] ?? [];
    const meant = (name) => values.find((one) => isSame(one, name)) ?? values.find((one) => isSame(valueName(column, one), name));
    const each = meant(value) === undefined && sign === "=" ? value.split(" or ").map(meant) : [meant(value)];
    return (each.includes(undefined) || sign.endsWith("~") || (column !== "label" && !["=", "!="].includes(sign)) ? [value.trim()] : each).map((one) => column + sign + one);
  }
  return [text];
}

export function showFilters(slot) {
  if (slot && bar.parentNode !== slot) slot.append(bar);
  drawColumns(info.filters, info.ranges);
  bar.hidden = !slot || !(byId("columns").children.length || Object.keys(info.filters).some((column) => column !== "group") || state.where.length);
  byId("edited-row").hidden = state.view === "search" || !(labels?.edited || state.edited);
  byId("edited").checked = Boolean(state.edited);
  for (const details of bar.querySelectorAll("details")) {
    const inputs = [...details.querySelectorAll("input")];
    for (const input of inputs) {
      if (input.type === "checkbox") input.checked = state.where.includes(input.value);
      // The default value stands for the address, so that redrawing leaves a half-typed number alone.
      else if (input.defaultValue !== (valuesAfter(input.name).at(-1) ?? "")) input.value = input.defaultValue = valuesAfter(input.name).at(-1) ?? "";
    }
    details.classList.toggle("active", inputs.some((input) => (input.type === "checkbox" ? input.checked : input.value)));
  }
  const chip = ([words, own]) => element("li", {}, button(`${words}  ×`, { key: `chip ${words}`, ariaLabel: `Remove the filter ${words}`, onclick: () => filterBy(without(own)) }));
  redraw(byId("chips"), filtersInWords().map(chip), byId("condition"));
}

const addTyped = reported(async (text) => {
  const parsed = await Promise.all(conditionsIn(text).map((one) => getJson("condition", { text: one }))), [{ column, sign }] = parsed;
  const values = parsed.flatMap(({ value, matching }) => (matching.length ? matching : [value])), chosen = valuesAfter(`${column}=`);
  // A second `=` condition on a column would widen the filter, but a user who types it expects both to hold.
  if (sign === "=" && chosen.length && !(chosen.length === 1 && values.includes(chosen[0]))) {
    throw new Error(`A filter already asks for ${column}=${valueName(column, chosen[0])}. Remove that first, or tick both in the list to allow either.`);
  }
  byId("condition").value = "";
  filterBy([...state.where, ...values.map((one) => column + sign + one)]);
});

byId("typed").onsubmit = (event) => {
  event.preventDefault();
  if (byId("condition").value.trim()) changing(addTyped(byId("condition").value.trim()));
};
byId("edited").onchange = ({ target }) => go({ edited: target.checked ? 1 : null });

document.addEventListener("click", ({ target }) => {
  const open = bar.querySelector("details[open]");
  if (open && !open.contains(target)) open.open = false;
});
bar.onkeydown = ({ key }) => {
  const open = bar.querySelector("details[open]");
  if (key === "Escape" && open) Object.assign(open, { open: false }).firstChild.focus();
};
