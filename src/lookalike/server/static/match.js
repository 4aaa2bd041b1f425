// The explanation of a match on both images: its maps, and the best matches of the region that is pointed at.

import { byId, clamp, element, fixed, percent } from "./dom.js";
import { HeatMap } from "./heat.js";
import { className } from "./info.js";

const MARK = "#00ffb3", EVIDENCE = "finding:";
const HELP = "Yellow marks the regions that add most to the similarity, and blue those that lower it. A thicker line or a stronger colour means more. Point at a region to see its best matches in the other image.";

const shownFinding = () => (byId("shown").value.startsWith(EVIDENCE) ? byId("shown").value.slice(EVIDENCE.length) : null);

export class Match {
  pointed = null;
  #maps = new Map();

  /** `why` is the server's explanation, and `style` a function that gives the style to draw its maps in. */
  constructor(why, style) {
    [this.why, this.style, this.rows, this.columns] = [why, style, why.map_a[0].length, why.map_a[0][0].length];
    const subspaces = why.subspaces.length > 1 ? why.subspace_names.map((name, index) => [String(index), `only the match in ${name}`]) : [];
    const findings = Object.keys(why.findings).sort().map((name) => [EVIDENCE + name, `the signs of ${className(name)}`]), chosen = byId("shown").value;
    const options = [["all", "the whole match"], ...subspaces, ...findings];
    byId("shown").replaceChildren(...options.map(([value, text]) => element("option", { value, selected: value === chosen }, text)));
    byId("shown").parentNode.hidden = options.length < 2;
  }

  /** One side of the match, in the form that `Viewer.explain` takes. `pointed` is called when the pointer moves. */
  side(side, pointed) {
    const pointTo = (cell) => {
      this.pointed = cell === null ? null : { side, cell };
      pointed();
    };
    return {
      number: side === "a" ? this.why.query_image : this.why.image,
      shares: this.why[`parts_${side}`],
      draw: (pen, onScreen) => this.#draw(side, pen, onScreen),
      pointAt: (point) => pointTo(point && this.#cellAt(side, point)),
      step: (direction) => {
        pointTo(this.#cellBeside(side, direction));
        return this.#box(side, this.pointed.cell);
      },
    };
  }

  /** What the colours mean. */
  legend() {
    const finding = shownFinding();
    if (!finding) return HELP;
    const [a, b] = ["a", "b"].map((side) => this.why.findings[finding][`probability_${side}`]).map((one) => (one === null ? "no prediction" : percent(one)));
    return `Yellow speaks for ${className(finding)}, and blue against it. Its probability is ${a} in the query, and ${b} in the similar case.`;
  }

  inWords() {
    if (!this.pointed) return this.legend();
    const { side, cell } = this.pointed, [best] = this.why[`matches_${side}`][cell];
    const name = (one) => `row ${Math.floor(one / this.columns) + 1}, column ${(one % this.columns) + 1}`;
    const match = best ? `Its best match is in ${name(best[0])} of the ${side === "b" ? "query" : "similar case"}.` : "Nothing matches it.";
    return `The region in ${name(cell)} adds ${fixed(this.#grid(side).flat()[cell], 4)} to the ${shownFinding() ? "log-odds" : "similarity"}. ${match}`;
  }

  /** Each grid cell's contribution, summed over the subspaces that are shown. */
  #grid(side) {
    if (shownFinding()) return this.why.findings[shownFinding()][`map_${side}`];
    const maps = this.why[`map_${side}`].filter((_, index) => ["all", String(index)].includes(byId("shown").value));
    return maps[0].map((cells, row) => cells.map((_, column) => maps.reduce((sum, map) => sum + map[row][column], 0)));
  }

  /** The box of a grid cell: left, top, right, bottom, as fractions of the image. */
  #box(side, cell) {
    const [left, top, right, bottom] = this.why[`box_${side}`], width = (right - left) / this.columns, height = (bottom - top) / this.rows;
    const x = left + (cell % this.columns) * width, y = top + Math.floor(cell / this.columns) * height;
    return [x, y, x + width, y + height];
  }

  #draw(side, pen, onScreen) {
    const key = `${side} ${byId("shown").value}`;
    if (!this.#maps.has(key)) this.#maps.set(key, new HeatMap(this.#grid(side), this.why[`box_${side}`]));
    this.#maps.get(key).draw(pen, onScreen, this.style());
    const { side: pointedSide, cell: pointedCell } = this.pointed ?? {};
    const marked = !this.pointed || this.style() === "none" ? [] : pointedSide === side ? [[pointedCell, 1]] : this.why[`matches_${pointedSide}`][pointedCell];
    for (const [cell, share] of marked) {
      Object.assign(pen, { strokeStyle: MARK, globalAlpha: share / marked[0][1], lineWidth: cell === marked[0][0] ? 4 : 1.5 }).strokeRect(...onScreen(this.#box(side, cell)));
    }
    pen.globalAlpha = 1;
  }

  #cellAt(side, [x, y]) {
    const [left, top, right, bottom] = this.why[`box_${side}`], row = Math.floor(this.rows * (y - top) / (bottom - top)), column = Math.floor(this.columns * (x - left) / (right - left));
    return row >= 0 && row < this.rows && column >= 0 && column < this.columns ? row * this.columns + column : null;
  }

  #cellBeside(side, [right, down]) {
    const { rows, columns } = this, from = this.pointed?.side === side ? this.pointed.cell : null;
    const [row, column] = from === null ? [rows >> 1, columns >> 1] : [Math.floor(from / columns) + down, (from % columns) + right];
    return clamp(row, 0, rows - 1) * columns + clamp(column, 0, columns - 1);
  }
}
