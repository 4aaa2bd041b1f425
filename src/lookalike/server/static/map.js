// The gallery as a map.

import { go, numbersIn, state, toQuery } from "./address.js";
import { caseRoute, getJson, latest, request } from "./api.js";
import { Camera } from "./camera.js";
import { card } from "./cards.js";
import { ARROWS, button, byId, counted, element, place, redraw, whenChanged } from "./dom.js";
import { drawDots } from "./dots.js";
import { COLOURS, NO_COLOUR, classColour, dot, hasFindings, revision } from "./info.js";
import { drawLasso, isDrawingLasso, isInside, showLassoed, watchLasso } from "./lasso.js";
import { deselect, select } from "./selection.js";
import { shelfName, sorting } from "./sorting.js";
import { chooseThumbnails, clearThumbnails, drawThumbnails, thumbnailAt } from "./thumbnails.js";

const REACH = 14, NOTHING = { ids: [], x: [], y: [], shelf: [], shelves: [] };
const canvas = byId("map"), camera = new Camera(canvas, { draw, settled, tap, margin: 30 });
let points = NOTHING, colours = [NO_COLOUR], isLit = null, pointed = null, layouts = 0, lassoed = [], hasFailed = false;

const placeOf = (point) => [points.x[point], points.y[point]];
const hasThumbnails = () => byId("thumbnails").ariaPressed === "true";
const viewpoint = () => (camera.zoom > 1 ? [...camera.centre, camera.zoom].map((value) => Number(value.toFixed(4))).join() : null);

function draw(pen, ratio) {
  drawDots(pen, ratio, camera, points, colours, isLit);
  drawThumbnails(pen, camera, points, colours);
  drawLasso(pen, camera);
  if (pointed === null) return;
  Object.assign(pen, { strokeStyle: "#12293d", lineWidth: 2.5 }).beginPath();
  pen.arc(...camera.toScreen(placeOf(pointed)), 9, 0, 2 * Math.PI);
  pen.stroke();
}

function settled() {
  if (state.view !== "map") return;
  if (hasThumbnails()) chooseThumbnails(camera, points, isLit);
  camera.redraw();
  go({ at: viewpoint() }, { replace: true });
}

/**
 * The case nearest to a pixel, among the cases that `allowed` accepts. `allowed` gets a case's offset from the pixel.
 */
function nearest(pixel, reach, allowed = () => true) {
  const [x, y] = camera.toWorld(pixel), [across, down] = camera.scales;
  let best = null, least = reach ** 2;
  for (let point = 0; point < points.x.length; point++) {
    const right = (points.x[point] - x) * across, below = (points.y[point] - y) * down, square = right * right + below * below;
    if (square < least && allowed(right, below)) [best, least] = [point, square];
  }
  return best;
}

const pointUnder = (pixel) => thumbnailAt(camera, points, pixel) ?? nearest(pixel, REACH);
const searchBy = (point) => go(toQuery({ case: points.ids[point] }));

const describe = latest(async (signal, id) => {
  const facts = id && await (await request(caseRoute(id), {}, { signal })).json();
  signal.throwIfAborted();
  byId("map-pointed").replaceChildren(...(facts ? [card(facts)] : []));
}, { isUrgent: false });

function pointAt(point) {
  if (point === pointed) return;
  pointed = point;
  // The card lies in a lower corner, on the side away from its case.
  if (point !== null) byId("map-pointed").classList.toggle("right", camera.toScreen(placeOf(point))[0] < camera.size[0] / 2);
  describe(points.ids[point]);
  camera.redraw();
}

/** A touch screen has no hovering, so the first tap on a case only shows it. */
function tap(pixel, isTouch) {
  const point = pointUnder(pixel);
  if (point !== null && (!isTouch || point === pointed)) searchBy(point);
  else pointAt(point);
  byId("map-pointed").classList.toggle("tapped", isTouch);
}

function coloursOf(shelves) {
  const { by, clusters } = sorting(), bySize = shelves.filter(({ key }) => key).sort((a, b) => b.total - a.total);
  const colourOf = (shelf) => (by === "label" && classColour(shelf.key)) || COLOURS[clusters ? shelf.key - 1 : bySize.indexOf(shelf)];
  return [NO_COLOUR, ...shelves.map((shelf) => (by || clusters ? colourOf(shelf) ?? NO_COLOUR : COLOURS[0]))];
}

const load = latest(async (signal, asked) => {
  byId("map-status").textContent = "Laying out the gallery…";
  canvas.ariaBusy = "true";
  let found = NOTHING;
  try {
    found = await getJson("layout", asked, { signal });
    const sample = found.ids.length < found.total ? `A sample of ${found.ids.length.toLocaleString("en")} of ` : "";
    const several = asked.by === "label" && hasFindings() ? " One with several findings counts under its rarest." : "";
    byId("map-status").textContent = found.total ? `${sample}${counted(found.total, "case")}. Each dot is one case. Click it to find similar cases.${several}` : "No case passes the filters.";
  } finally {
    if (!signal.aborted) {
      hasFailed = found === NOTHING;
      if (hasFailed) {
        byId("map-status").textContent = "The map could not be loaded.";
        layOut.forget();
      }
      pointAt(null);
      clearThumbnails();
      points = { ...found, x: Float32Array.from(found.x), y: Float32Array.from(found.y), shelf: Int8Array.from(found.shelf) };
      [colours, canvas.ariaBusy] = [coloursOf(points.shelves), "false"];
      light(state.shelf, state.lasso, ++layouts);
    }
  }
}, { isUrgent: false });

function chooseInLegend(key) {
  go({ shelf: key === state.shelf ? null : key });
  if (state.lasso) select(lassoed);
}

function drawLegend(shelves) {
  const entry = ({ key, total }, index) => element("li", {}, element(
    "button",
    { type: "button", key: `legend ${key}`, ariaPressed: String(key === state.shelf), onclick: () => chooseInLegend(key) },
    dot(colours[index + 1]), shelfName(key), element("small", {}, total.toLocaleString("en")),
  ));
  redraw(byId("legend"), shelves.length > 1 || state.shelf !== undefined ? shelves.map(entry) : []);
}

// Only a new lasso, or a choice in the legend, selects cases. Anything else would tick again what the user has unticked.
const selectLassoed = whenChanged((lasso) => lasso && select(lassoed));

function keepLassoed(ids, lasso) {
  const before = lassoed, within = new Set(lassoed = ids ?? []);
  showLassoed(ids);
  // A case that a filter has hidden must not be labelled unseen.
  deselect(before.filter((id) => !within.has(id)));
  if (points.ids.length) selectLassoed(lasso);
}

/** Highlight the cases that are chosen by the legend and by the lasso. */
const light = whenChanged((key, lasso) => {
  const shelf = points.shelves.findIndex((one) => one.key === key), outline = numbersIn(lasso);
  const passes = (point) => (shelf < 0 || points.shelf[point] === shelf) && (!outline || isInside(outline, ...placeOf(point)));
  isLit = shelf >= 0 || outline ? Uint8Array.from(points.ids, (_, point) => passes(point)) : null;
  if (hasFailed) showLassoed(null); // The selection stays, so that a passing fault does not lose it.
  else keepLassoed(outline && points.ids.filter((_, point) => isLit[point]), lasso);
  drawLegend(points.shelves);
  camera.moveTo(camera.centre);
});

const layOut = whenChanged((asked) => load(asked));

export function showMap() {
  const [x, y, zoom] = numbersIn(state.at)?.filter(Number.isFinite) ?? [];
  if ((state.at ?? null) !== viewpoint()) camera.moveTo(zoom ? [x, y] : [0.5, 0.5], zoom ?? 1);
  return layOut(sorting(), revision) || light(state.shelf, state.lasso, layouts);
}

camera.mostZoom = 200;
watchLasso(camera);
byId("lassoed").prepend(button("×", { className: "close", ariaLabel: "Remove the lasso", onclick: () => { select([]); go({ lasso: null }); canvas.focus(); } }));
byId("thumbnails").onclick = () => {
  byId("thumbnails").ariaPressed = String(!hasThumbnails());
  clearThumbnails();
  settled();
};
canvas.onpointermove = (event) => {
  if (event.pointerType !== "touch" && !camera.isDragging && !isDrawingLasso()) pointAt(pointUnder(place(event, canvas)));
};
canvas.onpointerleave = (event) => event.pointerType === "touch" || pointAt(null);
canvas.onkeydown = (event) => {
  if (event.key === "Enter" && pointed !== null) searchBy(pointed);
  if (event.key === "Escape") pointAt(null);
  if (!ARROWS[event.key] || event.shiftKey || event.altKey) return;
  event.preventDefault();
  const [right, down] = ARROWS[event.key], isAhead = (x, y) => x * right + y * down > Math.max(REACH, Math.abs(x * down + y * right));
  pointAt((pointed === null ? nearest(camera.toScreen(camera.centre), Infinity) : nearest(camera.toScreen(placeOf(pointed)), Infinity, isAhead)) ?? pointed);
  if (pointed !== null) camera.reveal(placeOf(pointed));
};
