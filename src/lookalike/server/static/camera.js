// Panning and zooming a canvas. d3-zoom handles the mouse, the wheel and fingers, and this file adds keys and buttons.

import { ARROWS, button, debounced, element, place } from "./dom.js";
import { select, zoom } from "./vendor/d3.js";

const STEP = 1.6, TAP_REACH = 6, MILLISECONDS_TO_SETTLE = 150;

export class Camera {
  world = [1, 1];
  centre = [0.5, 0.5];
  /** The zoom factor. At 1, the whole scene (the "world") is in view. */
  zoom = 1;
  mostZoom = 32;
  isDragging = false;
  #gestures = zoom();
  #isDrawing = false;
  #isLocked = false;
  #size = [1, 1];

  /**
   * `draw` gets a canvas context whose unit is the CSS pixel. With `margin`, the world is stretched to fill the canvas.
   * `tap` gets a pixel, and whether a finger tapped it. `wheelZooms` says whether a turn of the wheel is meant to zoom.
   */
  constructor(canvas, { draw, settled = () => {}, tap = () => {}, wheelZooms = () => true, margin = 0 }) {
    Object.assign(this, { canvas, draw, margin, settled: debounced(settled, MILLISECONDS_TO_SETTLE) });
    canvas.after(element(
      "div",
      { className: "zoom repeats" },
      button("−", { ariaLabel: "Zoom out", title: "Zoom out", onclick: () => this.zoomBy(1 / STEP) }),
      button("+", { ariaLabel: "Zoom in", title: "Zoom in", onclick: () => this.zoomBy(STEP) }),
      button("Fit", { title: "Zoom out until everything is in view", onclick: () => this.fit() }),
    ));
    this.#gestures
      .extent(() => [[margin, margin], this.size.map((pixels) => pixels - margin)])
      .clickDistance(TAP_REACH)
      .filter((event) => (event.type === "wheel" ? wheelZooms(event) : this.#takes(event)))
      .on("zoom", (event) => this.#follow(event))
      .on("end", () => { this.isDragging = false; });
    select(canvas).call(this.#gestures).on("dblclick.zoom", null);

    let pressed = null;
    canvas.addEventListener("pointerdown", (event) => { pressed = { isTouch: event.pointerType === "touch", wasLocked: this.#isLocked }; });
    canvas.addEventListener("click", (event) => pressed && !pressed.wasLocked && tap(place(event, canvas), pressed.isTouch));
    canvas.addEventListener("keydown", (event) => this.#key(event));
    new ResizeObserver(() => canvas.clientWidth && this.moveTo(this.centre)).observe(canvas);
  }

  get size() {
    if (this.canvas.clientWidth) this.#size = [this.canvas.clientWidth, this.canvas.clientHeight];
    return this.#size;
  }

  /** Pixels for one unit of the world along each axis, when the zoom factor is 1. */
  get #fits() {
    const fits = this.size.map((pixels, axis) => Math.max(1, pixels - 2 * this.margin) / this.world[axis]);
    return this.margin ? fits : fits.map(() => Math.min(...fits));
  }

  /** Pixels for one unit of the world, along each axis. */
  get scales() {
    return this.#fits.map((fit) => this.zoom * fit);
  }

  /** The part of the world that is in view: left, top, right, bottom. */
  get view() {
    return [...this.toWorld([0, 0]), ...this.toWorld(this.size)];
  }

  toScreen(point) {
    const { scales, size } = this;
    return point.map((value, axis) => (value - this.centre[axis]) * scales[axis] + size[axis] / 2);
  }

  toWorld(point) {
    const { scales, size } = this;
    return point.map((value, axis) => (value - size[axis] / 2) / scales[axis] + this.centre[axis]);
  }

  /** A box of the world as left, top, width and height on the screen. */
  rectangle(box) {
    const [left, top] = this.toScreen(box.slice(0, 2)), [right, bottom] = this.toScreen(box.slice(2));
    return [left, top, right - left, bottom - top];
  }

  /** Lock the camera while another tool uses the pointer. When fully zoomed out, a swipe scrolls the page. */
  lock(isLocked) {
    this.#isLocked = isLocked;
    this.canvas.style.touchAction = isLocked || this.zoom > 1 ? "none" : "pan-y";
  }

  moveTo(centre, factor = this.zoom) {
    const fitted = (point) => point.map((value, axis) => value * this.#fits[axis]), canvas = select(this.canvas);
    this.#gestures.scaleExtent([1, this.mostZoom]).translateExtent([[0, 0], fitted(this.world)]).scaleTo(canvas, factor);
    this.#gestures.translateTo(canvas, ...fitted(centre));
  }

  fit() {
    this.moveTo(this.world.map((length) => length / 2), 1);
  }

  /** Centre and zoom the view so that the box fills this share of the canvas. */
  frame([left, top, right, bottom], share) {
    const [, , width, height] = this.rectangle([left, top, right, bottom]);
    this.moveTo([(left + right) / 2, (top + bottom) / 2], this.zoom * share * Math.min(this.size[0] / width, this.size[1] / height));
  }

  reveal(point) {
    if (this.toScreen(point).some((value, axis) => value < 20 || value > this.size[axis] - 20)) this.moveTo(point);
  }

  zoomBy(factor) {
    this.moveTo(this.centre, this.zoom * factor);
  }

  redraw() {
    if (this.#isDrawing) return;
    this.#isDrawing = true;
    requestAnimationFrame(() => {
      this.#isDrawing = false;
      this.drawNow();
    });
  }

  drawNow() {
    const ratio = Math.min(2, devicePixelRatio), [width, height] = this.size.map((pixels) => Math.round(ratio * pixels));
    if (this.canvas.width !== width || this.canvas.height !== height) Object.assign(this.canvas, { width, height });
    const pen = this.canvas.getContext("2d");
    pen.reset();
    pen.scale(ratio, ratio);
    this.draw(pen, ratio);
  }

  /** A pinch always zooms. One finger pans only when zoomed in, and otherwise scrolls the page. */
  #takes(event) {
    if (event.touches?.length > 1) return true;
    return !this.#isLocked && !event.button && !(event.touches && this.zoom === 1);
  }

  #follow({ transform, sourceEvent }) {
    this.zoom = transform.k;
    this.centre = transform.invert(this.size.map((pixels) => pixels / 2)).map((value, axis) => value / this.#fits[axis]);
    this.isDragging = Boolean(sourceEvent?.type.endsWith("move"));
    this.lock(this.#isLocked);
    this.redraw();
    this.settled();
  }

  #key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const factor = { "+": STEP, "=": STEP, "-": 1 / STEP, 0: 0 }[event.key], arrow = event.shiftKey && ARROWS[event.key];
    if (factor !== undefined) this.zoomBy(factor);
    else if (arrow) this.moveTo(this.toWorld(this.size.map((pixels, axis) => pixels * (0.5 + arrow[axis] / 5))));
    else return;
    event.preventDefault();
  }
}
