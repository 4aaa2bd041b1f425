// An explanation as a layer on both images: its map, and the matches of the region that is pointed at.

import { byId, clamp, element, fixed, percent } from "./dom.js";
import { className } from "./info.js";

// Contributions are drawn as dots, since a tint would change the colours by which a reader judges the image.
const FOR = "#ffe100", AGAINST = "#1e7bff", MARK = "#00ffb3", LARGEST_RADIUS = 0.2;
const EVIDENCE = "finding:";
const HELP = "Yellow speaks for the match and blue against it, each dot by its area. Point at a region, or use the arrow keys, to see its matches.";

const shownFinding = () => (byId("shown").value.startsWith(EVIDENCE) ? byId("shown").value.slice(EVIDENCE.length) : null);

export class Layer {
  pointed = null;

  constructor(why) {
    [this.why, this.rows, this.columns] = [why, why.map_a[0].length, why.map_a[0][0].length];
    const subspaces = why.subspaces.length > 1 ? why.subspace_names.map((name, index) => [String(index), `${name} only`]) : [];
    const findings = Object.keys(why.findings).sort().map((name) => [EVIDENCE + name, `the evidence of ${className(name)}`]), chosen = byId("shown").value;
    const options = [["all", "the whole match"], ...subspaces, ...findings];
    byId("shown").replaceChildren(...options.map(([value, text]) => element("option", { value, selected: value === chosen }, text)));
    byId("shown").parentNode.hidden = options.length < 2;
  }

  /** Each grid cell's contribution to the similarity, row by row, summed over the subspaces that are shown. */
  shares(side) {
    if (shownFinding()) return this.why.findings[shownFinding()][`map_${side}`].flat();
    const maps = this.why[`map_${side}`].filter((_, index) => ["all", String(index)].includes(byId("shown").value)).map((map) => map.flat());
    return maps[0].map((_, cell) => maps.reduce((sum, map) => sum + map[cell], 0));
  }

  /**
   * The contribution that gets the largest dot. An image from a case of many gets a separate scale, since its
   * contributions are small.
   */
  reach(side) {
    const sides = this.why.parts_a || this.why.parts_b ? [side] : ["a", "b"];
    return Math.max(1e-9, ...sides.flatMap((one) => this.shares(one)).map(Math.abs));
  }

  number(side) {
    return (side === "a" ? this.why.query_image : this.why.image) ?? 0;
  }

  /**
   * The box of a grid cell, or of the whole map if no cell is given: left, top, right, bottom, as fractions of the
   * image.
   */
  box(side, cell = null) {
    const [left, top, right, bottom] = this.why[`box_${side}`], width = (right - left) / this.columns, height = (bottom - top) / this.rows;
    const x = left + (cell % this.columns) * width, y = top + Math.floor(cell / this.columns) * height;
    return cell === null ? [left, top, right, bottom] : [x, y, x + width, y + height];
  }

  /** Draw the layer. `onScreen` converts a box in fractions of the image to a rectangle on the canvas. */
  draw(side, pen, onScreen) {
    const reach = this.reach(side);
    Object.assign(pen, { globalAlpha: byId("opacity").value / 100, strokeStyle: "#0009", lineWidth: 1 });
    this.shares(side).forEach((share, cell) => {
      const [left, top, width, height] = onScreen(this.box(side, cell)), radius = LARGEST_RADIUS * Math.min(width, height) * Math.sqrt(Math.abs(share) / reach);
      if (radius < 0.7) return;
      Object.assign(pen, { fillStyle: share > 0 ? FOR : AGAINST }).beginPath();
      pen.arc(left + width / 2, top + height / 2, radius, 0, 2 * Math.PI);
      pen.fill();
      pen.stroke();
    });
    pen.strokeStyle = MARK;
    const { side: pointedSide, cell: pointedCell } = this.pointed ?? {};
    const marked = !this.pointed ? [] : pointedSide === side ? [[pointedCell, 1]] : this.why[`matches_${pointedSide}`][pointedCell];
    for (const [cell, share] of marked) {
      Object.assign(pen, { globalAlpha: share / marked[0][1], lineWidth: cell === marked[0][0] ? 4 : 1.5 }).strokeRect(...onScreen(this.box(side, cell)));
    }
    pen.globalAlpha = 1;
  }

  pointAt(side, [x, y]) {
    const [left, top, right, bottom] = this.box(side), row = Math.floor(this.rows * (y - top) / (bottom - top)), column = Math.floor(this.columns * (x - left) / (right - left));
    this.pointed = row >= 0 && row < this.rows && column >= 0 && column < this.columns ? { side, cell: row * this.columns + column } : null;
  }

  step(side, [right, down]) {
    const { rows, columns } = this, from = this.pointed?.side === side ? this.pointed.cell : null;
    const [row, column] = from === null ? [rows >> 1, columns >> 1] : [Math.floor(from / columns) + down, (from % columns) + right];
    this.pointed = { side, cell: clamp(row, 0, rows - 1) * columns + clamp(column, 0, columns - 1) };
  }

  inWords() {
    const finding = shownFinding();
    if (!this.pointed && !finding) return HELP;
    if (!this.pointed) {
      const [a, b] = ["a", "b"].map((side) => this.why.findings[finding][`probability_${side}`]).map((one) => (one === null ? "no answer" : percent(one)));
      return `Yellow speaks for ${className(finding)} and blue against it. Its probability: ${a} in the query, and ${b} in the case.`;
    }
    const { side, cell } = this.pointed, [best] = this.why[`matches_${side}`][cell];
    const name = (one) => `row ${Math.floor(one / this.columns) + 1}, column ${(one % this.columns) + 1}`;
    const match = best ? `Over all subspaces, its best match is ${name(best[0])} of the ${side === "b" ? "query" : "case"}.` : "Nothing matches it.";
    return `The region in ${name(cell)} adds ${fixed(this.shares(side)[cell], 4)}${finding ? " to the log-odds" : ""}. ${match}`;
  }
}
