// Drawing round a part of the map, and listing the cases within. An outline is x, y, x, y and so on.

import { go, numbersIn, state } from "./address.js";
import { getJson, latest } from "./api.js";
import { card } from "./cards.js";
import { byId, counted, place } from "./dom.js";

const MOST_CORNERS = 60, ON_A_PAGE = 12;
const list = byId("lassoed").querySelector("ul"), more = byId("lassoed").querySelector("button");
let drawn = null, within = [], listed = 0;

export const isDrawingLasso = () => byId("lasso").ariaPressed === "true";
const keep = (outline) => go({ lasso: outline.map((value) => Number(value.toFixed(5))).join() });

export function watchLasso(camera) {
  const { canvas } = camera, switchTo = (isOn) => {
    byId("lasso").ariaPressed = String(isOn);
    camera.lock(isOn);
  };
  byId("lasso").onclick = () => switchTo(!isDrawingLasso());
  byId("select-view").onclick = () => {
    const [left, top, right, bottom] = camera.view;
    keep([left, top, right, top, right, bottom, left, bottom]);
  };
  canvas.addEventListener("pointerdown", (event) => {
    if (!isDrawingLasso()) return;
    drawn = [camera.toWorld(place(event, canvas))];
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (drawn?.push(camera.toWorld(place(event, canvas)))) camera.redraw();
  });
  for (const name of ["pointerup", "pointercancel"]) {
    canvas.addEventListener(name, () => {
      if (!drawn) return;
      const corners = drawn.filter((_, index) => index % Math.ceil(drawn.length / MOST_CORNERS) === 0);
      drawn = null;
      switchTo(false);
      if (corners.length > 2) keep(corners.flat());
      camera.redraw();
    });
  }
}

export function drawLasso(pen, camera) {
  const outline = drawn?.flat() ?? numbersIn(state.lasso) ?? [];
  Object.assign(pen, { strokeStyle: "#12293d", fillStyle: "#12293d0d", lineWidth: 2 }).beginPath();
  for (let at = 0; at < outline.length; at += 2) pen.lineTo(...camera.toScreen(outline.slice(at, at + 2)));
  pen.closePath();
  pen.fill();
  pen.stroke();
}

/** Whether the point is inside the outline, which is so if a ray from it crosses the outline an odd number of times. */
export function isInside(outline, x, y) {
  let inside = false;
  for (let at = 0, before = outline.length - 2; at < outline.length; before = at, at += 2) {
    const [ax, ay, bx, by] = [outline[at], outline[at + 1], outline[before], outline[before + 1]];
    if (ay > y !== by > y && x < ax + (bx - ax) * (y - ay) / (by - ay)) inside = !inside;
  }
  return inside;
}

const listMore = latest(async (signal) => {
  const ids = within.slice(listed, listed + ON_A_PAGE);
  const shelves = ids.length ? (await getJson("cases", { ids, limit: ON_A_PAGE }, { signal })).shelves : [];
  const cards = shelves.flatMap(({ cases }) => cases).map((one) => card(one, { open: "look" }));
  list.append(...cards);
  if (document.activeElement === more) cards[0]?.firstChild.focus();
  listed += ids.length;
  more.hidden = listed >= within.length;
});

/** List the cases inside the lasso. `ids` is null if there is no lasso. */
export function showLassoed(ids) {
  [within, listed] = [ids ?? [], 0];
  byId("lassoed").hidden = !ids;
  byId("lassoed-title").textContent = `${counted(within.length, "case")} in the drawn area`;
  list.replaceChildren();
  listMore();
}

more.onclick = () => listMore();
