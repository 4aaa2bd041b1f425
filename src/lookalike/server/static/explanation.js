// The two maps of an explanation, and the matches of the region that is pointed at.

import { ARROWS, byId, className, clamp, element, place } from "./page.js";

const SIDE = 600, FOR = [214, 39, 40], AGAINST = [33, 102, 222], MARK = "#00e676";
const HELP = "Red speaks for the match and blue against it. Point at a region, or use the arrow keys, to light up its matches.";
const EVIDENCE = "finding:";
const other = { a: "b", b: "a" };
let why = null, pointed = null;

const frame = (side) => byId(`side-${side}`);
const shownFinding = () => (byId("shown").value.startsWith(EVIDENCE) ? byId("shown").value.slice(EVIDENCE.length) : null);
const grid = () => [why.map_a[0].length, why.map_a[0][0].length];

export function hideExplanation() {
  byId("explanation").hidden = true;
}

export function showExplanation(explained, queryUrl, neighbour) {
  [why, pointed] = [explained, null];
  const shares = why.subspaces.map((share, index) => `${share.toFixed(4)} from ${why.subspace_names[index]}`);
  byId("sum").textContent = `Similarity ${why.similarity.toFixed(4)}${shares.length > 1 ? `: ${shares.join(", ")}` : ""}.`
    + (why.from_preview ? " The case's file is gone or changed, so this is worked out from its preview, and is approximate." : "");
  const subspaces = shares.length > 1 ? shares.map((_, index) => element("option", { value: index }, `${why.subspace_names[index]} only`)) : [];
  const findings = Object.keys(why.findings).sort().map((name) => element("option", { value: EVIDENCE + name }, `the evidence of ${className(name)}`));
  if (!byId("shown").length) byId("shown").append(element("option", { value: "all" }, "the whole map"), ...subspaces, ...findings, element("option", { value: "none" }, "no map"));
  const [which, named] = why.image === null ? ["", ""] : [`?number=${why.image}`, `, image ${why.image + 1}, which has the largest share`];
  for (const [side, source, title] of [["a", queryUrl, "Query"], ["b", `api/cases/${neighbour.id}/image${which}`, (className(neighbour.label) ?? "No label") + named]]) {
    const whole = why[`whole_${side}`];
    frame(side).querySelector("img").src = source;
    frame(side).nextElementSibling.textContent = title + (whole ? `. ${side === "b" && named ? "The rest of the case" : "The image as a whole"} adds ${whole.toFixed(4)}, which has no place on the map.` : "");
  }
  byId("explanation").hidden = false;
  draw();
}

/** Each cell's share, row by row, in the subspaces that are shown. */
function cellShares(side) {
  const shown = byId("shown").value;
  if (shownFinding()) return why.findings[shownFinding()][`map_${side}`].flat();
  const maps = why[`map_${side}`].filter((_, index) => ["all", "none", String(index)].includes(shown)).map((map) => map.flat());
  return maps[0].map((_, cell) => maps.reduce((sum, map) => sum + map[cell], 0));
}

function rectangle(side, cell) {
  const [rows, columns] = grid(), [left, top, right, bottom] = why[`box_${side}`].map((edge) => edge * SIDE);
  const width = (right - left) / columns, height = (bottom - top) / rows;
  return [left + (cell % columns) * width, top + Math.floor(cell / columns) * height, width, height];
}

function draw() {
  const reach = Math.max(1e-9, ...["a", "b"].flatMap(cellShares).map(Math.abs));
  for (const side of ["a", "b"]) {
    const pen = Object.assign(frame(side).querySelector("canvas"), { width: SIDE, height: SIDE }).getContext("2d");
    Object.assign(pen, { strokeStyle: MARK, lineWidth: 4 });
    // A red map would be lost on red tissue.
    frame(side).querySelector("img").style.filter = pointed || byId("shown").value === "none" ? "" : "grayscale(1)";
    if (pointed?.side === side) pen.strokeRect(...rectangle(side, pointed.cell));
    else if (pointed) drawMatches(pen, side, why[`matches_${pointed.side}`][pointed.cell]);
    else if (byId("shown").value !== "none") drawMap(pen, side, reach);
  }
  byId("pointed").textContent = pointed ? describe(pointed) : shownFinding() ? describeFinding(shownFinding()) : HELP;
}

function describeFinding(name) {
  const [a, b] = ["a", "b"].map((side) => why.findings[name][`probability_${side}`]).map((one) => (one === null ? "no answer" : `${Math.round(100 * one)}%`));
  return `Red speaks for ${className(name)} and blue against it. Its probability: ${a} in the query, and ${b} in the case.`;
}

function drawMap(pen, side, reach) {
  const [rows, columns] = grid(), small = element("canvas", { width: columns, height: rows });
  const colours = cellShares(side).flatMap((share) => [...(share > 0 ? FOR : AGAINST), 170 * Math.abs(share) / reach]);
  small.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(colours), columns, rows), 0, 0);
  const [left, top, right, bottom] = why[`box_${side}`].map((edge) => edge * SIDE);
  pen.drawImage(small, left, top, right - left, bottom - top);
}

function drawMatches(pen, side, matches) {
  pen.fillStyle = "rgb(0 0 0 / 0.6)";
  pen.fillRect(0, 0, SIDE, SIDE);
  for (const [cell, share] of matches) {
    pen.clearRect(...rectangle(side, cell));
    pen.fillStyle = `rgb(0 0 0 / ${0.6 * (1 - share / matches[0][1])})`;
    pen.fillRect(...rectangle(side, cell));
  }
  if (matches.length) pen.strokeRect(...rectangle(side, matches[0][0]));
}

function describe({ side, cell }) {
  const columns = grid()[1], [best] = why[`matches_${side}`][cell];
  const name = (one) => `row ${Math.floor(one / columns) + 1}, column ${(one % columns) + 1}`;
  const match = best ? `Over all subspaces, its best match is ${name(best[0])} of the ${other[side] === "a" ? "query" : "case"}.` : "Nothing matches it.";
  return `The region in ${name(cell)} adds ${cellShares(side)[cell].toFixed(4)}${shownFinding() ? " to the log-odds" : ""}. ${match}`;
}

function point(side, row, column) {
  const [rows, columns] = grid();
  pointed = { side, cell: clamp(row, 0, rows - 1) * columns + clamp(column, 0, columns - 1) };
  draw();
}

for (const side of ["a", "b"]) {
  const release = () => { pointed = null; draw(); };
  frame(side).onpointermove = frame(side).onpointerdown = (event) => {
    const [x, y] = place(event, frame(side)), [left, top, right, bottom] = why[`box_${side}`], [rows, columns] = grid();
    point(side, Math.floor(rows * (y - top) / (bottom - top)), Math.floor(columns * (x - left) / (right - left)));
  };
  // A finger leaves as soon as it lifts, and what it lit should stay to be seen.
  frame(side).onpointerleave = (event) => event.pointerType === "touch" || release();
  frame(side).onblur = release;
  frame(side).onkeydown = (event) => {
    if (event.key === "Escape") release();
    if (!ARROWS[event.key]) return;
    event.preventDefault();
    const [rows, columns] = grid(), [right, down] = ARROWS[event.key];
    if (pointed?.side === side) point(side, Math.floor(pointed.cell / columns) + down, (pointed.cell % columns) + right);
    else point(side, Math.floor(rows / 2), Math.floor(columns / 2));
  };
}
byId("shown").onchange = draw;
