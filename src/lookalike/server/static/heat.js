// An explanation drawn over an image, as smooth outlines or as a heat map, and the controls that choose between them.

import { byId, element } from "./dom.js";
import { contours } from "./vendor/d3.js";

const FOR = [255, 225, 0], AGAINST = [40, 150, 255];
// The map is resampled to this many points a side, with a Gaussian kernel whose width is given in grid cells.
const SAMPLES = 128, SMOOTHING = 0.7;
// These are shares of the map's strongest value. Each outline also has its width in pixels.
const FAINTEST = 0.15, OUTLINES = [[0.4, 2], [0.75, 3.5]];
const MOST_OPACITY = 0.5;

function resampled(values) {
  return Array.from({ length: SAMPLES }, (_, sample) => {
    const at = (sample + 0.5) * values.length / SAMPLES - 0.5, weights = values.map((_, cell) => Math.exp(-(((cell - at) / SMOOTHING) ** 2) / 2));
    return weights.reduce((sum, weight, cell) => sum + weight * values[cell], 0) / weights.reduce((a, b) => a + b);
  });
}

/**
 * Smooth a grid, and scale it to lie between −1 and 1. Nearly every region adds a little to a similarity, even an empty
 * background, so only what exceeds the median region is kept.
 */
function standingOut(grid) {
  const rows = grid.map(resampled), columns = rows[0].map((_, column) => resampled(rows.map((row) => row[column])));
  const values = Float32Array.from({ length: SAMPLES ** 2 }, (_, at) => columns[at % SAMPLES][Math.floor(at / SAMPLES)]);
  const median = values.toSorted()[values.length >> 1];
  const excess = values.map((value) => (value > 0 ? Math.max(0, value - Math.max(0, median)) : Math.min(0, value - Math.min(0, median))));
  const strongest = excess.reduce((most, value) => Math.max(most, Math.abs(value)), 1e-9);
  return excess.map((value) => value / strongest);
}

export class HeatMap {
  /** `grid` holds each region's contribution, in rows. It covers `box`, which is given as fractions of the image. */
  constructor(grid, box) {
    const values = standingOut(grid), pixels = new ImageData(SAMPLES, SAMPLES);
    values.forEach((value, at) => pixels.data.set([...(value > 0 ? FOR : AGAINST), 255 * MOST_OPACITY * (Math.abs(value) - FAINTEST) / (1 - FAINTEST)], 4 * at));
    [this.box, this.tint] = [box, element("canvas", { width: SAMPLES, height: SAMPLES })];
    this.tint.getContext("2d").putImageData(pixels, 0, 0);
    const tracer = contours().size([SAMPLES, SAMPLES]);
    this.outlines = [[1, FOR], [-1, AGAINST]].flatMap(([sign, colour]) => OUTLINES.map(([level, width]) => (
      { colour, width, rings: tracer.contour(values.map((value) => sign * value), level).coordinates.flat() }
    )));
  }

  /** `onScreen` converts a box in fractions of the image to a rectangle on the canvas. */
  draw(pen, onScreen, style) {
    const [left, top, width, height] = onScreen(this.box);
    if (style === "heat") pen.drawImage(this.tint, left, top, width, height);
    for (const outline of style === "outline" ? this.outlines : []) {
      pen.beginPath();
      for (const ring of outline.rings) ring.forEach(([x, y], at) => pen[at ? "lineTo" : "moveTo"](left + x * width / SAMPLES, top + y * height / SAMPLES));
      // A dark edge keeps the line visible on a bright image.
      Object.assign(pen, { strokeStyle: "#0007", lineWidth: outline.width + 2, lineJoin: "round" }).stroke();
      Object.assign(pen, { strokeStyle: `rgb(${outline.colour})`, lineWidth: outline.width }).stroke();
    }
  }
}

/** Put the choice of a map's style into `slot`, and return a function that gives the chosen style. */
export function styleChoice(slot, changed) {
  slot.append(byId("map-style").content.cloneNode(true));
  for (const input of slot.querySelectorAll("input")) Object.assign(input, { name: slot.id, onchange: changed });
  return () => slot.querySelector(":checked").value;
}
