// Small helpers. Text only ever enters the page as a text node, never as markup.

export const byId = (id) => document.getElementById(id);
export const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
export const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
/** Whether the screen is narrow, by the same breakpoint as the style sheets use. */
export const isNarrow = () => matchMedia("(max-width: 44rem)").matches;
export const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const fixed = (value, digits = 3) => Number(value.toFixed(digits)).toFixed(digits).replace("-", "−");

export const dateAndTime = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

/** Tables often store a whole number such as 60 as "60.0". */
export const plain = (cell) => cell.replace(/^(-?\d+)\.0+$/, "$1");

/** Format a probability as a percentage, but never as 0% or 100%, which would claim certainty. */
export const percent = (share) => (share > 0.99 ? ">99%" : share < 0.01 ? "<1%" : `${Math.round(100 * share)}%`);

/** `key` names a control, so that focus finds it again after the page was redrawn. Empty children are left out. */
export function element(tag, { key, style, ...properties } = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  if (key) made.dataset.key = key;
  Object.assign(made.style, style);
  made.append(...children.filter(Boolean));
  return made;
}

export const button = (text, properties) => element("button", { type: "button", ...properties }, text);
export const keyed = (key, within = document) => [...within.querySelectorAll("[data-key]")].find((one) => one.dataset.key === key && one.checkVisibility());

/**
 * Replace the children. Focus stays on the same control, or else moves to the control in its place, or to `fallback`.
 */
export function redraw(container, children, fallback = null) {
  const controls = () => [...container.querySelectorAll("[data-key]")];
  const focused = document.activeElement, place = controls().indexOf(focused), { selectionStart, selectionEnd } = focused;
  container.replaceChildren(...children.filter(Boolean));
  if (place >= 0) (keyed(focused.dataset.key, container) ?? controls()[place] ?? controls().at(-1) ?? fallback)?.focus({ preventScroll: true });
  if (place >= 0 && focused.type === "text" && document.activeElement.type === "text") document.activeElement.setSelectionRange(selectionStart, selectionEnd);
}

/** Where a pointer is within an element, in pixels. */
export function place(event, target) {
  const frame = target.getBoundingClientRect();
  return [event.clientX - frame.left, event.clientY - frame.top];
}

/** Runs `work` only if its arguments differ from the last call's. */
export function whenChanged(work) {
  let last = null;
  const call = (...values) => last !== (last = JSON.stringify(values)) && work(...values);
  return Object.assign(call, { forget: () => { last = null; } });
}

export function debounced(work, milliseconds) {
  let timer = null;
  return (...values) => {
    clearTimeout(timer);
    timer = setTimeout(work, milliseconds, ...values);
  };
}

export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
