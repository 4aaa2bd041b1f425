// Carrying an outlined object through the neighbouring slices, with one request for each slice.

import { asJson, caseRoute, getJson } from "./api.js";

/** A point inside a mask, as fractions of the image. It is the first pixel of the mask's longest run. */
function pointIn(runs, width, height) {
  const longest = runs.reduce((best, run, index) => (index % 2 && run > runs[best] ? index : best), 1);
  const at = runs.slice(0, longest).reduce((sum, run) => sum + run);
  return [((at % width) + 0.5) / width, (Math.floor(at / width) + 0.5) / height];
}

/**
 * Follow the object from the image `start` through its `stack` in both directions, until it ends on each side. Yields
 * each image's `number`, its `drawing` as `drawingOf` gave it, the new `runs` of the structure, and a `point` in the object.
 */
export async function* carried({ id, number: start, drawing: first }, { stack, structure, window, drawingOf }) {
  const { width, height } = first, atStart = first.runs[structure], box = first.placeOf(structure);
  for (const step of [1, -1]) {
    for (let number = start + step, last = []; number >= stack.first && number < stack.first + stack.count; number += step) {
      const drawing = await drawingOf(number);
      if (drawing.width !== width || drawing.height !== height) break;
      const asked = { width, height, runs: [drawing.runs[structure], atStart, ...last], start, box };
      const found = await getJson(caseRoute(id, "/carry"), { number, window }, asJson("POST", asked));
      if (!found) break;
      last = [found.runs[1]];
      yield { number, drawing, runs: found.runs[0], point: pointIn(found.runs[1], width, height) };
    }
  }
}
