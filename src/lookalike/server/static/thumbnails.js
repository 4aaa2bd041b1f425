// The pictures on the map: as many as have room, and more as one zooms in.

import { previewOf } from "./cards.js";
import { element } from "./dom.js";

const MOST_KEPT = 600;
const images = new Map();
let chosen = [];

const sideOf = (camera) => Math.min(camera.size[0] / 7, 44 + 9 * Math.log2(camera.zoom));
export const clearThumbnails = () => { chosen = []; };

/**
 * Choose the thumbnails to draw. Thumbnails already on show stay while they fit. Fewer are drawn when zoomed out, so
 * that the dots stay visible.
 */
export function chooseThumbnails(camera, { ids, x, y }, isLit) {
  const apart = sideOf(camera) * (1.12 + 1.1 / camera.zoom), [left, top, right, bottom] = camera.view;
  const [wide, high] = camera.scales.map((scale) => apart / scale), kept = [];
  const consider = (point) => {
    if (x[point] < left || x[point] > right || y[point] < top || y[point] > bottom || (isLit && !isLit[point])) return;
    if (!kept.some((other) => Math.abs(x[other] - x[point]) < wide && Math.abs(y[other] - y[point]) < high)) kept.push(point);
  };
  chosen.forEach(consider);
  for (let point = 0; point < ids.length; point++) consider(point);
  chosen = kept;
  for (const id of chosen.map((point) => ids[point])) {
    const image = images.get(id) ?? element("img", { src: previewOf(id), onload: () => camera.redraw() });
    images.delete(id);
    images.set(id, image);
  }
  for (const id of [...images.keys()].slice(0, -MOST_KEPT)) images.delete(id);
}

export function drawThumbnails(pen, camera, { ids, x, y, shelf }, colours) {
  const side = sideOf(camera);
  for (const point of chosen) {
    const image = images.get(ids[point]), [left, top] = camera.toScreen([x[point], y[point]]).map((value) => value - side / 2);
    if (!image?.naturalWidth) continue;
    const square = Math.min(image.naturalWidth, image.naturalHeight);
    pen.fillStyle = colours[shelf[point] + 1];
    pen.fillRect(left - 2, top - 2, side + 4, side + 4);
    pen.drawImage(image, (image.naturalWidth - square) / 2, (image.naturalHeight - square) / 2, square, square, left, top, side, side);
  }
}

export function thumbnailAt(camera, { x, y }, pixel) {
  return chosen.find((point) => camera.toScreen([x[point], y[point]]).every((value, axis) => Math.abs(value - pixel[axis]) <= sideOf(camera) / 2));
}
