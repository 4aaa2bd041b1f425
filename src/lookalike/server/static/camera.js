// Panning and zooming a canvas, by mouse, wheel, fingers, keys and buttons.

import { ARROWS, button, clamp, debounced, element, place } from "./dom.js";

const STEP = 1.6, TAP_REACH = 6, MILLISECONDS_TO_SETTLE = 150;

export class Camera {
  world = [1, 1];
  centre = [0.5, 0.5];
  /** The zoom factor. At 1, the whole scene (the "world") is in view. */
  zoom = 1;
  mostZoom = 32;
  #pointers = new Map();
  #travelled = 0;
  #isDrawing = false;
  #isLocked = false;
  #size = [1, 1];

  /**
   * `draw` gets a canvas context whose unit is the CSS pixel. With `margin`, the world is stretched to fill the canvas.
   */
  constructor(canvas, { draw, settled = () => {}, tap = () => {}, margin = null }) {
    Object.assign(this, { canvas, draw, tap, margin, settled: debounced(settled, MILLISECONDS_TO_SETTLE) });
    canvas.after(element(
      "div",
      { className: "zoom" },
      button("−", { ariaLabel: "Zoom out", onclick: () => this.zoomBy(1 / STEP) }),
      button("+", { ariaLabel: "Zoom in", onclick: () => this.zoomBy(STEP) }),
      button("Fit", { onclick: () => this.fit() }),
    ));
    canvas.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    canvas.addEventListener("keydown", (event) => this.#key(event));
    canvas.addEventListener("pointerdown", (event) => this.#press(event));
    canvas.addEventListener("pointermove", (event) => this.#drag(event));
    for (const name of ["pointerup", "pointercancel"]) canvas.addEventListener(name, (event) => this.#release(event));
    new ResizeObserver(() => canvas.clientWidth && this.moveTo(this.centre, this.zoom)).observe(canvas);
    this.lock(false);
  }

  get size() {
    if (this.canvas.clientWidth) this.#size = [this.canvas.clientWidth, this.canvas.clientHeight];
    return this.#size;
  }

  /** Pixels for one unit of the world, along each axis. */
  get scales() {
    const fits = this.size.map((pixels, axis) => (pixels - 2 * (this.margin ?? 0)) / this.world[axis]);
    return fits.map((own) => this.zoom * (this.margin ? own : Math.min(...fits)));
  }

  get isDragging() {
    return this.#pointers.size > 0 && this.#travelled > TAP_REACH;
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

  moveTo(centre, zoom = this.zoom) {
    this.zoom = clamp(zoom, 1, this.mostZoom);
    const { scales, size } = this;
    this.centre = centre.map((value, axis) => {
      const half = Math.min((size[axis] / 2 - (this.margin ?? 0)) / scales[axis], this.world[axis] / 2);
      return clamp(value, half, this.world[axis] - half);
    });
    this.lock(this.#isLocked);
    this.redraw();
    this.settled();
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

  /** Zoom by a factor, and pan so that the point under the pixel `from` moves to the pixel `to`. */
  zoomBy(factor, from = this.size.map((pixels) => pixels / 2), to = from) {
    const held = this.toWorld(from);
    this.zoom = clamp(this.zoom * factor, 1, this.mostZoom);
    const under = this.toWorld(to);
    this.moveTo(this.centre.map((value, axis) => value + held[axis] - under[axis]));
  }

  redraw() {
    if (this.#isDrawing) return;
    this.#isDrawing = true;
    requestAnimationFrame(() => {
      this.#isDrawing = false;
      const ratio = Math.min(2, devicePixelRatio), [width, height] = this.size.map((pixels) => Math.round(ratio * pixels));
      if (this.canvas.width !== width || this.canvas.height !== height) Object.assign(this.canvas, { width, height });
      const pen = this.canvas.getContext("2d");
      pen.reset();
      pen.scale(ratio, ratio);
      this.draw(pen, ratio);
    });
  }

  #wheel(event) {
    event.preventDefault();
    // Browsers report a pinch on a touchpad as small wheel events with the control key held.
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 5 : 1);
    this.zoomBy(Math.exp(-clamp(pixels, -200, 200) / 400), place(event, this.canvas));
  }

  #key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const factor = { "+": STEP, "=": STEP, "-": 1 / STEP, 0: 0 }[event.key], arrow = event.shiftKey && ARROWS[event.key];
    if (factor !== undefined) this.zoomBy(factor);
    else if (arrow) this.zoomBy(1, arrow.map((sign, axis) => sign * this.size[axis] / 5), [0, 0]);
    else return;
    event.preventDefault();
  }

  #press(event) {
    if (this.#isLocked || event.button) return;
    this.#travelled = this.#pointers.size ? Infinity : 0;
    this.#pointers.set(event.pointerId, place(event, this.canvas));
    this.canvas.setPointerCapture(event.pointerId);
  }

  #drag(event) {
    if (!this.#pointers.has(event.pointerId)) return;
    const grip = () => {
      const [first, second = first] = this.#pointers.values();
      return [first.map((value, axis) => (value + second[axis]) / 2), Math.hypot(first[0] - second[0], first[1] - second[1]) || 1];
    };
    const [from, spread] = grip();
    this.#pointers.set(event.pointerId, place(event, this.canvas));
    const [to, spreadNow] = grip();
    this.#travelled += Math.hypot(to[0] - from[0], to[1] - from[1]);
    this.zoomBy(spreadNow / spread, from, to);
  }

  #release(event) {
    const wasDown = this.#pointers.delete(event.pointerId);
    if (wasDown && event.type === "pointerup" && this.#travelled <= TAP_REACH) this.tap(place(event, this.canvas), event);
  }
}
