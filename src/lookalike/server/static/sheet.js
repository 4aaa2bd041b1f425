// Pictures with captions and notes, saved as one PNG.

import { byId, download, element } from "./dom.js";

const GAP = 20, LINE = 21, FONT = "15px Helvetica, Arial, sans-serif";

function wrapped(pen, text, width) {
  return text.split(" ").reduce((lines, word) => {
    const longer = `${lines.at(-1)} ${word}`.trim();
    return pen.measureText(longer).width > width && lines.at(-1) ? [...lines, word] : [...lines.slice(0, -1), longer];
  }, [""]);
}

const sizeOf = ({ width, height }) => [width, height];

/**
 * Save the cells as one PNG. A cell has an `image`, the lines of its `caption`, and optionally a `box` in fractions.
 * The first cell has the first column to itself.
 */
export function saveSheet(cells, { columns, side, notes, name }) {
  const canvas = element("canvas"), pen = Object.assign(canvas.getContext("2d"), { font: FONT }), width = columns * (side + GAP) + GAP;
  const linesOf = (texts, most) => texts.filter(Boolean).flatMap((text) => wrapped(pen, text, most));
  const lines = linesOf([...notes, byId("disclaimer").textContent], width - 2 * GAP), captions = cells.map(({ caption }) => linesOf(caption, side));
  const high = Math.min(side, Math.max(...cells.map(({ image }) => side * sizeOf(image)[1] / sizeOf(image)[0])));
  const rowHeight = high + LINE * Math.max(...captions.map(({ length }) => length)) + GAP, end = GAP + rowHeight * (Math.ceil((cells.length - 1) / (columns - 1)) || 1);
  Object.assign(canvas, { width, height: end + LINE * lines.length + GAP });
  Object.assign(pen, { fillStyle: "white", textBaseline: "top", imageSmoothingQuality: "high", strokeStyle: "#00c864", lineWidth: 3 }).fillRect(0, 0, width, canvas.height);
  const write = (text, left, top, most, isBold = false) => Object.assign(pen, { fillStyle: "#1b2430", font: `${isBold ? "bold " : ""}${FONT}` }).fillText(text, left, top, most);

  cells.forEach(({ image, box }, index) => {
    const [column, row] = index ? [1 + (index - 1) % (columns - 1), Math.floor((index - 1) / (columns - 1))] : [0, 0];
    const left = GAP + column * (side + GAP), top = GAP + row * rowHeight, scale = Math.min(side / sizeOf(image)[0], high / sizeOf(image)[1]);
    const [across, down] = sizeOf(image).map((length) => scale * length);
    Object.assign(pen, { fillStyle: "black" }).fillRect(left, top, across, down);
    pen.drawImage(image, left, top, across, down);
    if (box) pen.strokeRect(left + box[0] * across, top + box[1] * down, (box[2] - box[0]) * across, (box[3] - box[1]) * down);
    captions[index].forEach((text, line) => write(text, left, top + high + 6 + line * LINE, side, !line));
  });
  lines.forEach((text, line) => write(text, GAP, end + line * LINE, width - 2 * GAP));
  canvas.toBlob((blob) => download(blob, name));
}
