// A whole slide to pan and zoom: a pyramid of pictures that load as they come into view, a scale bar and an overview.

import { caseRoute, coalesced, getBlob } from "./api.js";
import { place } from "./dom.js";
import { tile } from "./vendor/d3.js";

// A "block" is one square picture of the pyramid, since a "tile" is a part of the slide that the model has seen.
const BLOCK = 512, MOST_BLOCKS_KEPT = 150, WHOLE_SLIDE = [0, 0, 0];
const SMALLEST_MARK = 12, ROOM_FOR_WORDS = 70, LONGEST_BAR = 130, OVERVIEW = 256;

export class SlideView {
  #blocks = new Map();
  #isClosed = false;

  /** `slide` is as the server describes it, `number` one of the case's tiles on it, and `overview` a canvas. */
  constructor(camera, overview, slide, id, number) {
    Object.assign(this, { camera, overview, slide, id, number });
    const longest = Math.max(slide.width, slide.height);
    this.deepest = Math.max(0, Math.ceil(Math.log2(longest / BLOCK)));
    Object.assign(camera, { world: [slide.width, slide.height], mostZoom: Math.max(4, longest / 120) }).fit();
    Object.assign(overview, { width: OVERVIEW * slide.width / longest, height: OVERVIEW * slide.height / longest, hidden: false });
    overview.onpointerdown = overview.onpointermove = (event) => {
      if (event.buttons) camera.moveTo(place(event, overview).map((pixels) => pixels * slide.width / overview.clientWidth));
    };
  }

  close() {
    this.#isClosed = this.overview.hidden = true;
  }

  /** Load the blocks that are in view, the middle first. The view may move meanwhile, so each is chosen anew. */
  sharpen = coalesced(async () => {
    while (!this.#isClosed) {
      const [x, y] = this.camera.centre, distance = ([left, top, right, bottom]) => Math.hypot(left + right - 2 * x, top + bottom - 2 * y);
      const wanted = this.#inView(this.#level()).sort((a, b) => distance(this.#boxOf(a)) - distance(this.#boxOf(b)));
      const block = [WHOLE_SLIDE, ...wanted].find((one) => !this.#blocks.has(String(one)));
      if (!block) return;
      const box = this.#boxOf(block), side = Math.max(16, Math.ceil(Math.max(box[2] - box[0], box[3] - box[1]) / 2 ** (this.deepest - block[2])));
      this.#blocks.set(String(block), await createImageBitmap(await getBlob(caseRoute(this.id, "/slide"), { box, side, number: this.number })));
      const kept = new Set([WHOLE_SLIDE, ...wanted].map(String));
      if (this.#blocks.size > MOST_BLOCKS_KEPT) this.#blocks.delete([...this.#blocks.keys()].find((key) => !kept.has(key)));
      this.camera.redraw();
    }
  });

  /** Draw the blocks that have arrived, with the sharper ones on top. */
  draw(pen) {
    for (let level = 0; level <= this.#level(); level++) {
      for (const block of this.#inView(level).filter((one) => this.#blocks.has(String(one)))) {
        // Whole pixels leave no seams between the blocks.
        const box = this.#boxOf(block), [left, top, right, bottom] = [box.slice(0, 2), box.slice(2)].flatMap((corner) => this.camera.toScreen(corner)).map(Math.round);
        pen.drawImage(this.#blocks.get(String(block)), left, top, right - left, bottom - top);
      }
    }
    this.#drawOverview();
  }

  /** A mark has a `box` and perhaps a `rank`. `own` is the box of the tile that is on show, if any is. */
  drawMarks(pen, marks, own) {
    const isOwn = ({ box }) => String(box) === String(own);
    Object.assign(pen, { font: "bold 12px sans-serif", textBaseline: "bottom" });
    for (const mark of [...marks.filter((one) => !isOwn(one)), ...(own ? [marks.find(isOwn) ?? { box: own }] : [])]) {
      const [left, top, width, height] = this.#onScreen(mark.box), colour = isOwn(mark) ? "#10161d" : "#00796b";
      if (isOwn(mark)) Object.assign(pen, { strokeStyle: "white", lineWidth: 7 }).strokeRect(left, top, width, height);
      Object.assign(pen, { strokeStyle: colour, fillStyle: colour, lineWidth: isOwn(mark) ? 3 : 1.5 }).strokeRect(left, top, width, height);
      const text = isOwn(mark) && width > ROOM_FOR_WORDS ? "This tile" : mark.rank;
      if (!text || left + width < 0 || top + height < 0) continue;
      // A mark that reaches beyond the view's upper or left edge keeps its number in sight.
      const [x, y] = [Math.max(left, 1), Math.max(top, 15)];
      pen.fillRect(x - 1, y - 15, pen.measureText(text).width + 8, 15);
      Object.assign(pen, { fillStyle: "white" }).fillText(text, x + 3, y - 1);
    }
  }

  /** Draw a bar of a round length. A slide that states no resolution is measured in its pixels. */
  drawScale(pen) {
    const { microns } = this.slide, perPixel = (microns ?? 1) / this.camera.scales[0], most = LONGEST_BAR * perPixel, power = 10 ** Math.floor(Math.log10(most));
    const length = Number((power * [5, 2, 1].find((digit) => digit * power <= most)).toPrecision(1)), bottom = this.camera.size[1] - 8;
    const text = !microns ? `${length.toLocaleString("en")} pixels` : length < 1000 ? `${length} µm` : `${length / 1000} mm`;
    Object.assign(pen, { font: "13px sans-serif", textBaseline: "bottom", fillStyle: "#ffffffe0" });
    pen.fillRect(8, bottom - 32, Math.max(length / perPixel, pen.measureText(text).width) + 16, 32);
    Object.assign(pen, { fillStyle: "black" }).fillRect(16, bottom - 10, length / perPixel, 4);
    pen.fillText(text, 16, bottom - 13);
  }

  isAt(box, [x, y]) {
    const [left, top, width, height] = this.#onScreen(box);
    return x >= left && x <= left + width && y >= top && y <= top + height;
  }

  /** The level of the pyramid that has about the screen's resolution. Level 0 is one block for the whole slide. */
  #level() {
    return Math.max(0, Math.min(this.deepest, this.deepest + Math.round(Math.log2(this.camera.scales[0] * Math.min(2, devicePixelRatio)) + 0.25)));
  }

  /** The blocks of a level that are in view, each as its column, its row and the level. */
  #inView(level) {
    const side = BLOCK * 2 ** this.deepest, pixels = side * this.camera.scales[0];
    const blocks = tile().size(this.camera.size).tileSize(pixels / 2 ** level).scale(pixels).translate(this.camera.toScreen([side / 2, side / 2]))();
    return blocks.filter((block) => this.#boxOf(block).every((edge, at, box) => at < 2 || edge > box[at - 2]));
  }

  #boxOf([column, row, level]) {
    const side = BLOCK * 2 ** (this.deepest - level);
    return [column * side, row * side, Math.min(this.slide.width, (column + 1) * side), Math.min(this.slide.height, (row + 1) * side)];
  }

  #drawOverview() {
    const { width, height } = this.overview, pen = this.overview.getContext("2d"), whole = this.#blocks.get(String(WHOLE_SLIDE));
    const [left, top, right, bottom] = this.camera.view.map((value) => value * width / this.slide.width);
    pen.reset();
    if (whole) pen.drawImage(whole, 0, 0, width, height);
    Object.assign(pen, { strokeStyle: "#d50000", lineWidth: 4 }).strokeRect(left, top, right - left, bottom - top);
  }

  /** A box's rectangle on the screen, enlarged if needed so that it can be seen and clicked when zoomed out. */
  #onScreen(box) {
    const [left, top, width, height] = this.camera.rectangle(box), grow = Math.max(0, SMALLEST_MARK - width) / 2;
    return [left - grow, top - grow, width + 2 * grow, height + 2 * grow];
  }
}
