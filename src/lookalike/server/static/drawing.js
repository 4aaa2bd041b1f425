// The masks of one image while they are edited: their pixels, their outlines, and the steps that can be undone.
// The server sends and takes a mask as the lengths of its runs of pixels, row by row, beginning outside the mask.

const MOST_STEPS = 200;

function runsOf(pixels) {
  const runs = [0];
  for (const value of pixels) {
    if (value === runs.length % 2) runs.push(0);
    runs[runs.length - 1]++;
  }
  return runs;
}

function pixelsOf(runs, length) {
  const pixels = new Uint8Array(length);
  runs.reduce((start, run, index) => (pixels.fill(index % 2, start, start + run), start + run), 0);
  return pixels;
}

/** Return a mask's area and its edge as paths, in its pixels. */
function pathsOf(pixels, width, height) {
  const [area, edge] = [new Path2D(), new Path2D()], line = (x, y, toX, toY) => (edge.moveTo(x, y), edge.lineTo(toX, toY));
  for (let y = 0; y < height; y++) {
    for (let x = 0, at = y * width, start = 0; x < width; x++, at++) {
      if (!pixels[at]) continue;
      if (x === 0 || !pixels[at - 1]) line((start = x), y, x, y + 1);
      if (!pixels[at - width]) line(x, y, x + 1, y);
      if (!pixels[at + width]) line(x, y + 1, x + 1, y + 1);
      if (x < width - 1 && pixels[at + 1]) continue;
      line(x + 1, y, x + 1, y + 1);
      area.rect(start, y, x + 1 - start, 1);
    }
  }
  return { area, edge };
}

export class Drawing {
  /** The box and the clicks for the object that SAM is outlining, with the `runs` that the mask had before them. */
  prompt = null;
  /** For each structure, where its latest object was worked on, in order. These are boxes in fractions of the image. */
  places = {};
  #pixels = [];
  #paths = [];
  #steps = [];

  /** `mask` is the server's description of an image's mask. */
  constructor({ runs, ...mask }) {
    Object.assign(this, mask).#restore(runs);
  }

  get runs() {
    return this.#pixels.map(runsOf);
  }

  get isChanged() {
    return this.#steps.length > 0;
  }

  get lastStep() {
    return this.#steps.at(-1);
  }

  get isEmpty() {
    return !this.#pixels.some((pixels) => pixels.includes(1));
  }

  /** Remember the present state, so that the changes that follow can be undone as one step, which may be part of a `carry`. */
  beginStep({ prompt = null, carry = null } = {}) {
    this.#steps = [...this.#steps.slice(1 - MOST_STEPS), { runs: this.runs, prompt: this.prompt, places: this.places, carry }];
    this.prompt = prompt;
  }

  undo() {
    const step = this.#steps.pop();
    if (!step) return;
    [this.prompt, this.places] = [step.prompt, step.places];
    this.#restore(step.runs);
  }

  /** Remember a box around a new object, or a point that was added to the mask. A point outside the image is ignored. */
  workAt(structure, { box = null, point = null }) {
    if (!box && !point.every((value) => value >= 0 && value < 1)) return;
    this.places = { ...this.places, [structure]: box ? [box] : [...(this.places[structure] ?? []), [...point, ...point]] };
  }

  /** The latest place that still holds some of the mask. Failing that it is the latest place, or null if there is none. */
  placeOf(structure) {
    const { width, height } = this, places = this.places[structure] ?? [];
    const holdsMask = (box) => {
      const [left, top, right, bottom] = box.map((edge, side) => Math.floor(edge * (side % 2 ? height : width)));
      for (let y = top; y <= bottom; y++) if (this.#pixels[structure].subarray(y * width + left, y * width + Math.min(right + 1, width)).includes(1)) return true;
      return false;
    };
    return places.findLast(holdsMask) ?? places.at(-1) ?? null;
  }

  replace(structure, runs) {
    this.#pixels[structure] = pixelsOf(runs, this.width * this.height);
    this.#changed(structure);
  }

  /** Paint a line with round ends between two points, with the value 1 or 0. */
  stroke(structure, [fromX, fromY], [toX, toY], radius, value) {
    const [alongX, alongY] = [toX - fromX, toY - fromY], squared = alongX ** 2 + alongY ** 2 || 1;
    const span = (a, b, length) => [Math.max(0, Math.floor(Math.min(a, b) - radius)), Math.min(length, Math.max(a, b) + radius)];
    const [[left, right], [top, bottom]] = [span(fromX, toX, this.width), span(fromY, toY, this.height)];
    for (let y = top; y < bottom; y++) {
      for (let x = left; x < right; x++) {
        const [offX, offY] = [x + 0.5 - fromX, y + 0.5 - fromY], share = Math.min(1, Math.max(0, (offX * alongX + offY * alongY) / squared));
        if (Math.hypot(offX - share * alongX, offY - share * alongY) <= radius) this.#pixels[structure][y * this.width + x] = value;
      }
    }
    this.#changed(structure);
  }

  /** Draw the masks with a pen whose unit is their pixel. `unit` is the size of one screen pixel. */
  draw(pen, unit, active) {
    this.#pixels.forEach((pixels, structure) => {
      const { area, edge } = (this.#paths[structure] ??= pathsOf(pixels, this.width, this.height));
      Object.assign(pen, { fillStyle: `${this.colours[structure]}24`, strokeStyle: this.colours[structure], lineWidth: (structure === active ? 2 : 1) * unit, lineCap: "square" });
      pen.fill(area);
      pen.stroke(edge);
    });
  }

  #restore(runs) {
    [this.#pixels, this.#paths] = [runs.map((own) => pixelsOf(own, this.width * this.height)), []];
  }

  #changed(structure) {
    const own = this.#pixels[structure], others = this.may_overlap ? [] : this.#pixels.filter((pixels) => pixels !== own);
    for (const pixels of others) for (let at = 0; at < own.length; at++) pixels[at] &= ~own[at];
    this.#paths = [];
  }
}
