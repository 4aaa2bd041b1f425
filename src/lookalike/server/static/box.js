// Drawing a box on the query, by pointer or keyboard. A box is left, top, right and bottom, as fractions.

import { ARROWS, byId, clamp, place } from "./page.js";

const STEP = 0.05, SMALLEST = 0.02, FIRST = [0.3, 0.3, 0.7, 0.7];
export let box = null;

export function setBox(value) {
  box = value;
  byId("box").hidden = byId("clear-box").hidden = !box;
  if (!box) return;
  const [left, top, right, bottom] = box.map((side) => 100 * side);
  Object.assign(byId("box").style, { left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` });
}

export function watchBox(changed) {
  const query = byId("query");
  let start = null;
  const change = (value) => { setBox(value); changed(); };

  query.onpointerdown = (event) => {
    start = place(event, query);
    query.setPointerCapture(event.pointerId);
  };
  query.onpointermove = (event) => {
    if (!start) return;
    const [x, y] = place(event, query);
    setBox([Math.min(x, start[0]), Math.min(y, start[1]), Math.max(x, start[0]), Math.max(y, start[1])]);
  };
  query.onpointerup = query.onpointercancel = () => {
    start = null;
    change(box && Math.min(box[2] - box[0], box[3] - box[1]) > SMALLEST ? box : null);
  };
  query.onkeydown = (event) => {
    if (event.key === "Escape") change(null);
    if (!ARROWS[event.key]) return;
    event.preventDefault();
    change(box ? shifted(ARROWS[event.key], event.shiftKey) : FIRST);
  };
  byId("clear-box").onclick = () => { change(null); query.focus(); };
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
