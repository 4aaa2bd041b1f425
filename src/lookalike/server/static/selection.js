// The ticked cases, and the tray that labels them or makes a concept of them.

import { go, state } from "./address.js";
import { concepts, keptConcepts } from "./concepts.js";
import { byId, counted, element, redraw, whenChanged } from "./dom.js";
import { labels } from "./info.js";
import { labelForm } from "./labelling.js";
import { reported, showDone } from "./notices.js";

// A concept's examples are stored in the address, whose length is limited.
const MOST_EXAMPLES = 50;
let selected = new Set();

/** Lengthen the page by the tray's height, so that everything can be scrolled out from under it. */
const makeRoom = () => document.documentElement.style.setProperty("--tray", `${byId("tray").offsetHeight}px`);
new ResizeObserver(makeRoom).observe(byId("tray"));

export function select(ids) {
  selected = new Set(ids);
  for (const box of document.querySelectorAll(".tick input")) box.checked = selected.has(box.value);
  if (!selected.size && byId("tray").contains(document.activeElement)) document.querySelector("main > section:not([hidden]) h2").focus({ preventScroll: true });
  byId("tray").hidden = !selected.size;
  byId("tray").querySelector("b").textContent = `${counted(selected.size, "case")} selected`;
  makeRoom();
}

export function deselect(ids) {
  for (const id of ids) selected.delete(id);
  select(selected);
}

export function tick(id, name) {
  const onchange = ({ target }) => {
    if (!target.checked) return deselect([id]);
    const isFirst = !selected.size;
    select([...selected, id]);
    if (isFirst) target.closest(".card").scrollIntoView({ block: "nearest" }); // The tray may have appeared over it.
  };
  const box = element("input", { type: "checkbox", value: id, checked: selected.has(id), key: `tick ${id}`, ariaLabel: `Select ${name}`, onchange });
  return element("label", { className: "tick", title: "Select this case" }, box);
}

const drawForm = whenChanged((choices) => redraw(byId("tray-label"), [choices && labelForm("tray", () => [...selected], { done: deselect })]));
export const showTray = () => drawForm(labels?.choices);

byId("clear-selection").onclick = () => select([]);
byId("new-concept").onsubmit = reported((event) => {
  event.preventDefault();
  const name = event.target.querySelector("input").value.trim();
  if (!name || name === "marks") throw new Error("Say what these cases have in common, such as hair.");
  if (selected.size > MOST_EXAMPLES) throw new Error(`A slider takes up to ${MOST_EXAMPLES} examples. A few clear ones are enough.`);
  if (concepts().some((one) => one.name === name)) throw new Error(`There is a slider “${name}” already. Choose another name.`);
  go(keptConcepts([...concepts(), { name, examples: [...selected], strength: state.view === "search" ? 0.5 : 0 }]));
  event.target.reset();
  select([]);
  showDone(`“${name}” is now a slider under “Adjust the search”, in every search of this browser tab.`);
});
