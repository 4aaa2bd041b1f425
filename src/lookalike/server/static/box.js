// Drawing a box on the query, by pointer or keyboard. A box is left, top, right and bottom, as fractions.

import { go, numbersIn, state } from "./address.js";
import { ARROWS, byId, clamp, place } from "./dom.js";
import { info } from "./info.js";

const STEP = 0.05, SMALLEST = 0.02, FIRST = [0.3, 0.3, 0.7, 0.7];
const HELP = "To search by one region only, drag a box on the image.";
const KEYS = "Arrows move a box, and with Shift resize it. Enter searches by it, and Escape clears it.";
const query = byId("query");
let box = null, start = null;

const isAllowed = () => query.classList.contains("can-box");
const isChoosing = () => byId("draw-box").ariaPressed === "true";
const asText = (sides) => sides?.map((side) => Number(side.toFixed(3))).join() ?? null;

function setBox(value) {
  box = value;
  byId("box").hidden = !box;
  byId("box").classList.toggle("moving", asText(box) !== (state.box ?? null));
  if (!box) return;
  const [left, top, right, bottom] = box.map((side) => 100 * side);
  Object.assign(byId("box").style, { left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` });
}

export function showBox(canBox) {
  query.classList.toggle("can-box", canBox);
  byId("draw-box").hidden = byId("box-help").hidden = !canBox;
  byId("clear-box").hidden = !state.box;
  Object.assign(byId("by-masks"), { hidden: !(info.has_masks && (canBox || state.by_masks)), ariaPressed: String(Boolean(state.by_masks)) });
  if (!start) setBox(numbersIn(state.box));
}

function searchBy(value) {
  byId("draw-box").ariaPressed = "false";
  go({ box: asText(value), by_masks: null });
  setBox(numbersIn(state.box));
}

function shifted(direction, resizing) {
  const next = [...box];
  direction.forEach((sign, axis) => {
    const step = clamp(sign * STEP, resizing ? box[axis] + SMALLEST - box[axis + 2] : -box[axis], 1 - box[axis + 2]);
    next[axis + 2] = Math.min(1, box[axis + 2] + step);
    if (!resizing) next[axis] += step;
  });
  return next;
}

const fractions = (event) => place(event, query).map((value, axis) => clamp(value / [query.clientWidth, query.clientHeight][axis], 0, 1));

// A finger scrolls the page, unless the user has asked to choose a region.
query.onpointerdown = (event) => {
  if (!isAllowed() || event.button || (event.pointerType === "touch" && !isChoosing())) return;
  start = fractions(event);
  query.setPointerCapture(event.pointerId);
};
query.onpointermove = (event) => {
  if (!start) return;
  const [x, y] = fractions(event);
  setBox([Math.min(x, start[0]), Math.min(y, start[1]), Math.max(x, start[0]), Math.max(y, start[1])]);
};
query.onpointerup = query.onpointercancel = (event) => {
  if (!start) return;
  start = null;
  if (event.type === "pointerup" && box && Math.min(box[2] - box[0], box[3] - box[1]) > SMALLEST) searchBy(box);
  else setBox(numbersIn(state.box));
};
query.onkeydown = (event) => {
  if (!isAllowed() || event.altKey) return;
  if (event.key === "Escape") searchBy(null);
  if (event.key === "Enter") searchBy(box);
  if (!ARROWS[event.key]) return;
  event.preventDefault();
  setBox(box ? shifted(ARROWS[event.key], event.shiftKey) : FIRST);
};
query.onfocus = () => { byId("box-help").textContent = query.matches(":focus-visible") ? KEYS : HELP; };
query.onblur = () => {
  byId("box-help").textContent = HELP;
  if (!start) setBox(numbersIn(state.box));
};
byId("box-help").textContent = HELP;
byId("draw-box").onclick = () => { byId("draw-box").ariaPressed = String(!isChoosing()); };
byId("by-masks").onclick = () => go(state.by_masks ? { by_masks: null } : { by_masks: 1, masks: 1, box: null, finding: null });
byId("clear-box").onclick = () => { searchBy(null); query.focus(); };
