// The map's dots, written straight into pixels. A canvas's own circles are too slow for 100,000.

let image = null;

/** `colours` has a CSS colour, such as #0072b2, for each value of `shelf` from -1. `isLit` dots lie on top. */
export function drawDots(pen, ratio, camera, { x, y, shelf }, colours, isLit) {
  const { width, height } = pen.canvas;
  if (image?.width !== width || image?.height !== height) image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer).fill(0xffffffff);
  const [left, top] = camera.toScreen([0, 0]).map((value) => ratio * value), [across, down] = camera.scales.map((value) => ratio * value);
  const room = Math.sqrt(width * height / Math.max(1, x.length)) * camera.zoom ** 0.7;
  const radius = Math.min(5 * ratio, Math.max(0.9, room / 4)), reach = Math.ceil(radius), [offsets, covers] = disc(radius, width);
  const tones = Uint32Array.from(colours, (colour) => Number.parseInt(colour.slice(5) + colour.slice(3, 5) + colour.slice(1, 3), 16));

  for (const lit of isLit ? [0, 1] : [1]) {
    for (let point = 0; point < x.length; point++) {
      const column = (left + x[point] * across) | 0, row = (top + y[point] * down) | 0;
      if (column < reach || row < reach || column >= width - reach || row >= height - reach || (isLit && isLit[point] !== lit)) continue;
      const tone = lit ? tones[shelf[point] + 1] : 0xe9e3df, centre = row * width + column;
      for (let part = 0; part < offsets.length; part++) {
        // For speed, the red and blue channels are blended in one multiplication, and green in another.
        const at = centre + offsets[part], cover = covers[part], under = pixels[at];
        const ends = ((tone & 0xff00ff) * cover + (under & 0xff00ff) * (256 - cover)) >>> 8;
        const green = ((tone & 0xff00) * cover + (under & 0xff00) * (256 - cover)) >>> 8;
        pixels[at] = 0xff000000 | (ends & 0xff00ff) | (green & 0xff00);
      }
    }
  }
  pen.putImageData(image, 0, 0);
}

/** The offsets of a dot's pixels from its centre, and how much of each pixel the dot covers, from 0 to 256. */
function disc(radius, width) {
  const offsets = [], covers = [], reach = Math.ceil(radius);
  for (let row = -reach; row <= reach; row++) {
    for (let column = -reach; column <= reach; column++) {
      const cover = Math.min(1, radius + 0.5 - Math.hypot(row, column));
      if (cover > 0.1) [offsets[offsets.length], covers[covers.length]] = [row * width + column, 220 * cover];
    }
  }
  return [Int32Array.from(offsets), Uint8Array.from(covers)];
}
