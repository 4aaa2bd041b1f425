// One side of the comparison: an image, a series or a slide, with its zoom, its window and the explanation's layer.

import { coalesced, getBlob, getJson } from "./api.js";
import { Camera } from "./camera.js";
import { ARROWS, byId, clamp, place } from "./dom.js";
import { asking } from "./query.js";
import { SlideView } from "./slide.js";
import { Steps } from "./steps.js";
import { Windowing } from "./windowing.js";

const SIDE = 2000, MARKED_TILES = 10;

export class Pane {
  subject = null;
  display = null;
  layer = null;
  number = 0;
  /** Further results on this slide, each with `box`, `rank` and `open`. */
  others = [];
  #image = null;
  #loaded = null;
  #slide = null;
  #matched = 0;

  /** `stepped` is called when the user chooses another image, and `pointed` when the layer's pointer moves. */
  constructor(side, role, { stepped, pointed }) {
    const figure = byId("pane").content.firstElementChild.cloneNode(true), canvas = figure.querySelector("canvas");
    byId("panes").append(Object.assign(figure, { id: `side-${side}` }));
    Object.assign(this, { side, figure, canvas, stepped, pointed });
    figure.querySelector(".role").textContent = role;
    canvas.ariaLabel = `${role}. Arrows choose a region, + and − zoom, Shift and arrows pan, and Page Up and Page Down step.`;
    this.camera = new Camera(canvas, { draw: (pen) => this.#draw(pen), settled: () => this.#slide?.sharpen(), tap: (pixel) => this.#tap(pixel) });
    this.windowing = new Windowing(figure.querySelector(".window"), () => this.#load());
    this.steps = new Steps(figure.querySelector(".steps"), (number) => this.#step(number));
    canvas.onpointermove = (event) => event.pointerType !== "touch" && !this.camera.isDragging && this.#pointAt(place(event, canvas));
    // A lifted finger counts as leaving the canvas, but the regions that it highlighted should stay visible.
    canvas.onpointerleave = canvas.onblur = (event) => event.pointerType === "touch" || this.#pointAt([-1e9, -1e9]);
    canvas.onkeydown = (event) => this.#key(event);
  }

  caption(title, name) {
    this.figure.querySelector("b").replaceChildren(...title.filter(Boolean));
    this.figure.querySelector(".name").textContent = name;
  }

  /** Show a `subject`, which has a `file` or an `id`. Opening the same subject again keeps its zoom and its window. */
  async open(subject, signal) {
    if (this.display && (subject.file ?? subject.id) === (this.subject.file ?? this.subject.id)) return;
    [this.subject, this.display, this.#image, this.#slide, this.number] = [subject, null, null, null, 0];
    this.steps.row.hidden = this.windowing.row.hidden = true;
    this.camera.redraw();
    this.display = await getJson(...asking(subject, "display", { signal })());
    this.windowing.offer(this.display.tones);
  }

  /** Show the image with this number. `matched` is the number of the image that matched best. */
  async showImage(number, matched = this.#matched) {
    const { subject } = this;
    [this.number, this.#matched] = [clamp(number, 0, this.display.images - 1), matched];
    if (this.display.slide && !this.display.slide.boxes[this.number]) {
      const display = await getJson(...asking(subject, "display")({ number: this.number }));
      if (subject !== this.subject) return;
      [this.display, this.#slide] = [display, null];
    }
    const { slide } = this.display;
    if (slide && !this.#slide) {
      Object.assign(this.camera, { world: [slide.width, slide.height], mostZoom: Math.max(slide.width, slide.height) / 60 });
      this.#slide = new SlideView(this.camera, slide, subject.id, this.number);
    }
    if (slide) this.camera.frame(this.#frame(), 0.45);
    else this.#load();
    this.setLayer(this.layer);
  }

  setLayer(layer) {
    this.layer = layer;
    const noun = this.display?.slide ? "Tile" : "Image", shares = layer?.why[`parts_${this.side}`] ?? [];
    if (this.display) this.steps.show({ number: this.number, matched: this.#matched, count: this.display.images, noun, titles: this.display.titles, shares });
    this.camera.redraw();
  }

  #load = coalesced(async () => {
    const { subject, display, camera } = this;
    if (!display) return;
    const parameters = { side: SIDE, window: this.windowing.value, number: display.images > 1 ? this.number : null, mask: byId("masks").checked || null };
    if (this.#image && JSON.stringify(parameters) === this.#loaded) return;
    const image = await createImageBitmap(await getBlob(...asking(subject, "image")(parameters)));
    if (subject !== this.subject) return;
    this.#loaded = JSON.stringify(parameters);
    const isAnother = !this.#image || String(camera.world) !== String([image.width, image.height]);
    this.#image = image;
    if (isAnother) Object.assign(camera, { world: [image.width, image.height], mostZoom: 16 }).fit();
    camera.redraw();
  });

  #step(number) {
    this.showImage(number);
    this.stepped();
  }

  /** Where the explained image lies in the world. */
  #frame() {
    return this.display.slide?.boxes[this.number] ?? [0, 0, ...this.camera.world];
  }

  #inWorld(box) {
    const frame = this.#frame();
    return box.map((share, side) => frame[side % 2] + share * (frame[2 + (side % 2)] - frame[side % 2]));
  }

  /**
   * Whether the explanation belongs to the image on show. After a step to another image, it is hidden until the new
   * explanation arrives.
   */
  #hasLayer() {
    return Boolean(this.layer && (this.#image || this.#slide) && this.layer.number(this.side) === this.number);
  }

  /** The boxes to mark on a slide. For a slide that is one case, these are the tiles that contribute most. */
  #marks() {
    const shares = this.layer?.why[`parts_${this.side}`] ?? [], { id, boxes } = this.display.slide;
    const best = [...shares.keys()].sort((a, b) => shares[b] - shares[a]).slice(0, MARKED_TILES);
    const own = best.map((number, index) => ({ box: boxes[number], rank: index + 1, open: () => this.#step(number) })).filter(({ box }) => box);
    return [...own, ...this.others.filter(({ slide }) => slide === id)];
  }

  #draw(pen) {
    pen.imageSmoothingQuality = "high";
    if (this.#slide) this.#slide.draw(pen);
    else if (this.#image) pen.drawImage(this.#image, ...this.camera.rectangle(this.#frame()));
    if (this.#hasLayer()) this.layer.draw(this.side, pen, (box) => this.camera.rectangle(this.#inWorld(box)));
    this.#slide?.drawMarks(pen, this.#marks(), this.#frame());
  }

  #pointAt(pixel) {
    if (!this.#hasLayer()) return;
    const frame = this.#frame();
    this.layer.pointAt(this.side, this.camera.toWorld(pixel).map((value, axis) => (value - frame[axis]) / (frame[axis + 2] - frame[axis])));
    this.pointed();
  }

  #tap(pixel) {
    const mark = this.#slide && !this.#slide.isAt(this.#frame(), pixel) && this.#marks().find(({ box }) => this.#slide.isAt(box, pixel));
    if (mark) mark.open();
    else this.#pointAt(pixel);
  }

  #key(event) {
    const pages = { PageUp: -1, PageDown: 1 }[event.key], arrow = !event.shiftKey && !event.altKey && ARROWS[event.key];
    if (pages && this.display?.images > 1) this.#step(this.number + pages);
    else if (arrow && this.#hasLayer()) {
      this.layer.step(this.side, arrow);
      this.camera.reveal(this.#inWorld(this.layer.box(this.side, this.layer.pointed.cell)).slice(0, 2));
      this.pointed();
    } else return;
    event.preventDefault();
  }
}
