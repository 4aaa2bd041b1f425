// The viewer of one case: an image, a stack, a video or a slide, with its zoom, its window and what is drawn over it.
// A case by itself is one viewer, and a comparison is two.
//
// The user can ask for another slice or window faster than pictures arrive. The caption, the overlays and saved pictures
// therefore go by the picture that has arrived, and never by the controls.

import { changing } from "./actions.js";
import { go, state } from "./address.js";
import { caseRoute, coalesced, getBlob, getJson } from "./api.js";
import { Camera } from "./camera.js";
import { nameInParts } from "./cards.js";
import { ARROWS, byId, clamp, place } from "./dom.js";
import { classDots, className, info } from "./info.js";
import { asking } from "./query.js";
import { SlideView } from "./slide.js";
import { Steps, numberAt, ownFrame, positionInWords, positionOf } from "./steps.js";
import { Windowing } from "./windowing.js";

const SIDE = 2000, MARKED_TILES = 10, WHEEL_PIXELS_A_STEP = 40;
const CUT = "This plane is computed from the slices at a reduced resolution. Any tilt of the slices is not corrected.";

/** Sends the event "shown" when its picture changes, and "stepped" when the user has chosen another image. */
export class Viewer extends EventTarget {
  /** The case, as an object with either a `file` or an `id`. */
  subject = null;
  /** What the server knows about a gallery case. */
  facts = null;
  display = null;
  /**
   * Functions that draw over the image. Each gets a canvas context whose unit is the image's pixel, and the size of one
   * screen pixel in that unit.
   */
  overlays = new Set();
  /** Further results on this slide, each with `slide`, `box`, `rank` and `open`. */
  others = [];
  /** Whether the user may have the case's mask drawn into the picture. */
  offersMask = true;
  #wanted = null;
  #shown = null;
  #slide = null;
  #explanation = null;
  #best = null;
  #tool = null;
  #turned = 0;

  constructor(parent, id, role = "") {
    super();
    const figure = byId("viewer").content.firstElementChild.cloneNode(true), canvas = figure.querySelector("canvas");
    parent.append(Object.assign(figure, { id }));
    Object.assign(this, { figure, canvas, extras: figure.querySelector(".extras") });
    this.#part("role").textContent = role;
    canvas.ariaLabel = `${role || "The case"}. + and − zoom, Shift and arrows pan, and Page Up and Page Down step.`;
    this.camera = new Camera(canvas, {
      draw: (pen) => this.#draw(pen), settled: () => this.#slide?.sharpen(), tap: (pixel) => this.#tap(pixel), wheelZooms: (event) => !this.#wheelSteps(event),
    });
    canvas.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    this.windowing = new Windowing(this.#part("window"), () => this.#load());
    this.steps = new Steps(this.#part("steps"), (position) => this.#step(position));
    this.#part("mask").querySelector("input").onchange = ({ target }) => go({ masks: target.checked ? 1 : null }, { replace: true });
    this.#watchPointer(canvas);
    canvas.onkeydown = (event) => this.#key(event);
  }

  /** The number of the case's image that is on show. It is null while there is none, and for a cut across slices. */
  get number() {
    return this.#shown && !this.#shown.isWhole ? numberAt(this.#shown) : null;
  }

  /** The plane and the index of the cut that is on show, or null if the picture is one of the case's own images. */
  get cut() {
    return this.#shown?.stack?.plane ? { plane: this.#shown.stack.plane, index: this.#shown.index } : null;
  }

  /** The width and height of the picture, or of the whole slide, in its pixels. */
  get size() {
    return this.#shown && this.camera.world;
  }

  /**
   * Give the pointer to a tool, or with null back to panning. A tool may have a CSS `cursor`, and the methods `down`,
   * `move` and `up`, which get a point in the image's pixels and the event.
   */
  set tool(tool) {
    [this.#tool, this.canvas.style.cursor] = [tool, tool ? tool.cursor ?? "crosshair" : ""];
    this.camera.lock(Boolean(tool));
  }

  get tool() {
    return this.#tool;
  }

  redraw() {
    this.camera.redraw();
  }

  /** Open a case, without showing an image yet. Opening the same case again keeps its zoom and its window. */
  async open(subject, signal) {
    const isSame = this.display && (subject.file ?? subject.id) === (this.subject.file ?? this.subject.id);
    if (!isSame) this.close();
    const [facts, display] = await Promise.all([
      subject.id ? getJson(caseRoute(subject.id), {}, { signal }) : null,
      isSame ? this.display : getJson(...asking(subject, "display", { signal })()),
    ]);
    signal.throwIfAborted();
    Object.assign(this, { subject, facts, display });
    this.#part("label").replaceChildren(...(facts && "label" in info.filters ? [...classDots(facts.label), className(facts.label)].filter(Boolean) : []));
    // The time of a video's frame is left to the place, which follows the frame that is on show.
    this.#part("name").textContent = facts ? nameInParts(facts).slice(0, display.own_image === null ? 2 : 1).join(", ") : subject.name;
    if (isSame) return;
    this.windowing.offer(display.tones);
    this.steps.offer(display);
  }

  close() {
    this.#slide?.close();
    this.subject = this.facts = this.display = this.#wanted = this.#slide = this.#explanation = this.#best = null;
    this.steps.offer(null);
    this.windowing.row.hidden = this.#part("mask").hidden = true;
    for (const name of ["label", "name", "note"]) this.#part(name).replaceChildren();
    this.#arrive(null);
  }

  /** Show the image with this number. By default the image on show stays, or else the case opens in its middle. */
  show(number = null) {
    const { images, own_image, stacks: [stack], slide } = this.display;
    const first = { ...positionOf(this.display, own_image ?? (slide ? 0 : (stack?.count ?? 0) >> 1)), isWhole: Boolean(slide && images > 1) };
    return this.#goTo(number === null || number === (this.#wanted && !this.#wanted.isWhole && numberAt(this.#wanted)) ? this.#wanted ?? first : positionOf(this.display, number));
  }

  /**
   * Draw an explanation, or none. It has the `number` of its image, each image's `shares`, a method `draw`, and perhaps
   * the methods `pointAt` and `step`. `best` is the number of the image that matters most.
   */
  explain(explanation, note = "", best = this.#best) {
    [this.#explanation, this.#best, this.#part("note").textContent] = [explanation, explanation?.shares ? best : null, note];
    if (this.#wanted) this.steps.show(this.#wanted, explanation?.shares, this.#best);
    this.#describe();
    this.redraw();
  }

  /** The picture as it is on the screen, with its caption, as a cell for `saveSheet`. */
  asCell() {
    if (!this.#shown) throw new Error("The picture could not be loaded, so nothing was saved. Open the case again.");
    this.camera.drawNow();
    const text = (...names) => names.map((name) => this.#part(name).textContent).filter(Boolean).join(" · ");
    return { image: this.canvas, caption: [text("role", "label", "name"), text("place"), this.#shown.window, this.#shown.mask && "The outline is the predicted mask, unless one was accepted.", text("caveat"), text("note")] };
  }

  #part(name) {
    return this.figure.querySelector(`.${name}`);
  }

  async #goTo(position) {
    this.#wanted = position;
    this.steps.show(position, this.#explanation?.shares, this.#best);
    const mask = this.#part("mask");
    [mask.hidden, mask.querySelector("input").checked] = [!info.has_masks || !this.offersMask || Boolean(this.display.slide || position.stack?.plane), Boolean(state.masks)];
    await this.#load();
    return this.#shown?.stack === position.stack && this.#shown.index === position.index;
  }

  #step(position) {
    const arrival = this.#goTo(position);
    if (!this.steps.isPlaying) changing(arrival.then(() => this.dispatchEvent(new Event("stepped"))));
    return arrival;
  }

  #load = coalesced(async () => {
    const { subject, display } = this, position = this.#wanted;
    if (!position) return;
    if (display.slide) return this.#loadSlide(position);
    const { stack, index } = position, mask = (!this.#part("mask").hidden && Boolean(state.masks)) || null;
    const where = stack?.plane ? { number: stack.first, plane: stack.plane, cut: index } : { number: display.images > 1 ? numberAt(position) : null };
    const parameters = { side: SIDE, window: this.windowing.value, mask, ...where }, key = JSON.stringify(parameters), window = this.windowing.inWords();
    if (key === this.#shown?.key) return;
    const image = await createImageBitmap(await getBlob(...asking(subject, "image")(parameters)));
    if (display !== this.display) return;
    if (!this.#shown || String(this.camera.world) !== String([image.width, image.height])) Object.assign(this.camera, { world: [image.width, image.height], mostZoom: 16 }).fit();
    this.#arrive({ stack, index, image, key, window, mask });
  });

  async #loadSlide(position) {
    const { subject, display } = this, number = numberAt(position);
    if (position === this.#shown) return;
    if (!this.#slide?.slide.boxes[number]) {
      // A case may have several slides, and its display describes only one of them.
      const { slide } = display.slide.boxes[number] ? display : await getJson(...asking(subject, "display")({ number }));
      if (display !== this.display) return;
      this.#slide?.close();
      this.#slide = new SlideView(this.camera, this.#part("overview"), slide, subject.id, number);
    }
    this.#arrive(position);
    if (!position.isWhole) this.camera.frame(this.#frame(), 0.6);
    this.#slide.sharpen();
  }

  #arrive(shown) {
    this.#shown = shown;
    this.#part("place").textContent = !shown ? "" : shown.isWhole ? `Whole slide, with ${this.display.images.toLocaleString("en")} tiles` : positionInWords(this.display, shown);
    this.#describe();
    this.redraw();
    this.dispatchEvent(new Event("shown"));
  }

  /** Say what a computed plane is, what the boxes on a slide mean, or that the frame on show is not the case. */
  #describe() {
    const numbered = this.#explanation?.shares ? "the tiles that add most" : "the search’s other results on this slide", shown = this.#shown, own = this.display?.own_image ?? null;
    const isTile = this.#slide && shown && !shown.isWhole, hasOthers = this.#slide && shown && this.#marks().some(({ box }) => !isTile || String(box) !== String(this.#frame()));
    this.#part("caveat").textContent = [
      this.cut && CUT,
      shown && own !== null && own !== this.number && `This is another frame of the video. Searches, labels and maps use ${ownFrame(this.display)}.`,
      isTile && (this.display.images === 1 ? "The case is the framed tile, and not the slide around it." : "The case is the whole slide, which Fit shows."),
      hasOthers && `The numbered boxes are ${numbered}.`,
    ].filter(Boolean).join(" ");
    // A saved picture has the caveat, but not this help on the controls.
    const bars = this.#explanation?.shares && shown && !this.cut && `The bars show how much each ${shown.stack?.noun ?? "image"} adds.`;
    this.#part("help").textContent = [hasOthers && "Click one to open it.", bars].filter(Boolean).join(" ");
  }

  /** Where the image on show lies in the world. */
  #frame() {
    return this.#slide?.slide.boxes[numberAt(this.#shown)] ?? [0, 0, ...this.camera.world];
  }

  #inWorld(box) {
    const frame = this.#frame();
    return box.map((share, side) => frame[side % 2] + share * (frame[2 + (side % 2)] - frame[side % 2]));
  }

  /** The explanation, if it belongs to the image on show. After a step, it is hidden until the next one arrives. */
  get #fitting() {
    return this.#explanation && this.number === (this.#explanation.number ?? this.display.own_image ?? 0) ? this.#explanation : null;
  }

  /** The boxes to mark on a slide. For a slide that is one case, these are the tiles that contribute most. */
  #marks() {
    const shares = this.#explanation?.shares ?? [], { id, boxes } = this.#slide.slide;
    const best = [...shares.keys()].sort((a, b) => shares[b] - shares[a]).slice(0, MARKED_TILES);
    const own = best.map((number, index) => ({ box: boxes[number], rank: index + 1, open: () => this.#step(positionOf(this.display, number)) })).filter(({ box }) => box);
    return [...own, ...this.others.filter(({ slide }) => slide === id)];
  }

  #draw(pen) {
    if (!this.#shown) return;
    pen.imageSmoothingQuality = "high";
    if (this.#slide) this.#slide.draw(pen);
    else pen.drawImage(this.#shown.image, ...this.camera.rectangle(this.#frame()));
    this.#fitting?.draw(pen, (box) => this.camera.rectangle(this.#inWorld(box)));
    for (const overlay of this.overlays) {
      pen.save();
      pen.translate(...this.camera.toScreen([0, 0]));
      pen.scale(...this.camera.scales);
      overlay(pen, 1 / this.camera.scales[0]);
      pen.restore();
    }
    this.#slide?.drawMarks(pen, this.#marks(), this.#shown.isWhole ? null : this.#frame());
    this.#slide?.drawScale(pen);
  }

  #watchPointer(canvas) {
    const useTool = (action, event) => this.#shown && event.isPrimary && this.#tool?.[action]?.(this.camera.toWorld(place(event, canvas)), event);
    canvas.onpointerdown = (event) => {
      if (this.#tool) canvas.setPointerCapture(event.pointerId);
      useTool("down", event);
    };
    canvas.onpointerup = canvas.onpointercancel = (event) => useTool("up", event);
    canvas.onpointermove = (event) => {
      if (this.#tool) useTool("move", event);
      else if (event.pointerType !== "touch" && !this.camera.isDragging) this.#pointAt(place(event, canvas));
    };
    // A lifted finger counts as leaving the canvas, but the regions that it highlighted should stay visible.
    canvas.onpointerleave = canvas.onblur = (event) => event.pointerType === "touch" || this.#fitting?.pointAt?.(null);
  }

  #pointAt(pixel) {
    const frame = this.#fitting && this.#frame();
    this.#fitting?.pointAt?.(this.camera.toWorld(pixel).map((value, axis) => (value - frame[axis]) / (frame[axis + 2] - frame[axis])));
  }

  #tap(pixel) {
    const mark = this.#slide && !this.#slide.isAt(this.#frame(), pixel) && this.#marks().find(({ box }) => this.#slide.isAt(box, pixel));
    if (mark) mark.open();
    else this.#pointAt(pixel);
  }

  /** As in a radiologist's viewer, the wheel steps through a stack, and zooms only with Ctrl. A pinch on a touchpad sets Ctrl. */
  #wheelSteps(event) {
    return Boolean(this.#wanted && this.display.images > 1 && !this.display.slide && !event.ctrlKey && !event.metaKey);
  }

  #wheel(event) {
    if (!this.#wheelSteps(event)) return;
    event.preventDefault();
    this.#turned += event.deltaY * (event.deltaMode ? WHEEL_PIXELS_A_STEP : 1);
    if (Math.abs(this.#turned) < WHEEL_PIXELS_A_STEP) return;
    this.#stepBy(Math.sign(this.#turned));
    this.#turned = 0;
  }

  #stepBy(steps) {
    const { stack, index } = this.#wanted;
    this.#step({ stack, index: clamp(index + steps, 0, stack.count - 1) });
  }

  /** The arrow keys choose a region if the explanation has matches to show, and otherwise step through the stack. */
  #key(event) {
    const arrow = !event.shiftKey && !event.altKey && ARROWS[event.key];
    const steps = { PageUp: -1, PageDown: 1 }[event.key] ?? (arrow && arrow[0] + arrow[1]);
    if (arrow && this.#fitting?.step) this.camera.reveal(this.#inWorld(this.#fitting.step(arrow)).slice(0, 2));
    else if (steps && this.display?.images > 1 && this.#wanted) this.#stepBy(steps);
    else return;
    event.preventDefault();
  }
}
