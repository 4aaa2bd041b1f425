// What the parts of the page share. Text only ever enters the page as a text node, never as markup.

export const byId = (id) => document.getElementById(id);
export const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
export const clamp = (value, low, high) => Math.min(high, Math.max(low, value));

const classNames = new Map();
let hasFindings = false;

export function setLabels(info) {
  hasFindings = info.label_kind === "findings";
  for (const [label, name] of Object.entries(info.class_names)) classNames.set(label, name);
}

/** The classes that a label makes its image a case of. A finding that ends in "?" is unknown. */
export function partsOf(label) {
  if (label === null || !hasFindings) return label === null ? [] : [label];
  const present = label.split("|").filter((part) => !part.endsWith("?"));
  return present.length ? present : ["No known finding"];
}

export const className = (label) => (label === null ? null : partsOf(label).map((part) => classNames.get(part) ?? part).join(", "));

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Where a pointer is within an element, as fractions. */
export function place(event, target) {
  const frame = target.getBoundingClientRect();
  return [clamp((event.clientX - frame.left) / frame.width, 0, 1), clamp((event.clientY - frame.top) / frame.height, 0, 1)];
}

export function showError(message) {
  Object.assign(byId("error"), { textContent: message ?? "", hidden: !message });
}

/** GET the route or, with an image, POST it. A list becomes a repeated parameter. */
export async function request(route, parameters = {}, image = undefined) {
  const pairs = Object.entries(parameters).flatMap(([key, value]) => [value ?? []].flat().map((item) => [key, item]));
  const options = image && { method: "POST", body: image, headers: { "content-type": "application/octet-stream" } };
  const response = await fetch(`api/${route}?${new URLSearchParams(pairs)}`, options).catch(() => {
    throw new Error("The server does not answer. Is `lookalike serve` still running?");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({ detail: `The server failed with code ${response.status}.` }));
  throw new Error(Array.isArray(detail) ? `${detail[0].loc.at(-1)}: ${detail[0].msg}` : detail);
}
