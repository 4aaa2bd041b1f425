// The controls that step through a case's images: a choice of stack, a slider, and a button that plays them in turn.
// Bars above the slider show how much each image adds to an explanation.
//
// A position is a `stack`, as the server describes it, and an `index` within that stack.

import { capitalised, clamp, counted, element } from "./dom.js";

const IMAGES_A_SECOND = 10;

/** The position of the case's image with this number. */
export function positionOf({ stacks }, number) {
  const stack = stacks.findLast(({ first, plane }) => !plane && first <= number) ?? null;
  return { stack, index: stack ? clamp(number - stack.first, 0, stack.count - 1) : 0 };
}

/** The number of the case's image at a position, or null for a cut across the slices, which is no image of the case. */
export const numberAt = ({ stack, index }) => (stack?.plane ? null : (stack?.first ?? 0) + index);

/** A position's name, such as "Axial slice 12 of 28". */
export function positionInWords({ images, titles }, position) {
  const { stack, index } = position, title = titles?.[numberAt(position)];
  if (images < 2) return "";
  return capitalised(stack.noun === "frame" && title?.endsWith(" s") ? `${title} (${index + 1} of ${stack.count})` : `${stack.name} ${stack.noun} ${index + 1} of ${stack.count}`.trim());
}

/** The frame that is the case, such as "the frame at 2.8 s", or null if the case is not one frame of a video. */
export function ownFrame(display) {
  const number = display?.own_image ?? null, title = display?.titles?.[number];
  return number === null ? null : title?.endsWith(" s") ? `the ${title}` : `frame ${number + 1}`;
}

const stackName = ({ name, noun, count }) => capitalised(noun === "section" ? `${name}, as the model sees it` : name || counted(count, noun));

export class Steps {
  isPlaying = false;

  /** `chosen` gets the position that the user chose, and resolves to whether its image has arrived. */
  constructor(row, chosen) {
    [this.row, this.chosen] = [row, chosen];
    [this.select, this.slider, this.bars, this.play, this.toBest] = ["select", "input", "canvas", ".play", ".best"].map((selector) => row.querySelector(selector));
    this.slider.oninput = () => chosen({ stack: this.position.stack, index: this.slider.valueAsNumber });
    this.select.onchange = () => {
      const stack = this.display.stacks[this.select.selectedIndex];
      chosen({ stack, index: this.indices.get(stack) ?? stack.count >> 1 });
    };
    this.toBest.onclick = () => chosen(positionOf(this.display, this.display.own_image ?? this.best));
    this.play.onclick = () => (this.isPlaying ? this.stop() : this.#playOn());
  }

  /** Offer the images of another case, or none. */
  offer(display) {
    this.stop();
    [this.display, this.indices, this.row.hidden] = [display, new Map(), !(display?.images > 1)];
    this.select.replaceChildren(...(display?.stacks ?? []).map((stack) => element("option", {}, stackName(stack))));
    this.select.parentNode.hidden = this.select.length < 2;
    this.play.hidden = Boolean(display?.slide);
  }

  /** `shares` has each image's contribution to an explanation, and `best` is the number of the image that adds most. */
  show(position, shares, best) {
    [this.position, this.best] = [position, best];
    if (this.row.hidden) return;
    const isFrame = this.display.own_image !== null;
    const { stack, index } = position, noun = capitalised(stack.noun);
    this.indices.set(stack, index);
    this.select.selectedIndex = this.display.stacks.indexOf(stack);
    this.row.querySelector(".noun").textContent = noun;
    this.toBest.textContent = isFrame ? `Back to ${ownFrame(this.display)}` : `To the ${positionOf(this.display, best ?? 0).stack.noun} that adds most`;
    Object.assign(this.toBest, { hidden: !isFrame && best === null, disabled: numberAt(position) === this.display.own_image && isFrame });
    Object.assign(this.slider, { max: stack.count - 1, ariaLabel: noun, ariaValueText: positionInWords(this.display, position) }).value = index;
    const own = (!stack.plane && shares?.slice(stack.first, stack.first + stack.count)) || [];
    const [width, height] = [600, 40], pen = Object.assign(this.bars, { width, height, hidden: best === null }).getContext("2d");
    const most = own.reduce((a, b) => Math.max(a, b), 1e-9), wide = clamp(0.8 * width / stack.count, 1, 14);
    own.forEach((share, at) => {
      pen.fillStyle = at === index ? "#ffffff" : stack.first + at === best ? "#ffe100" : "#62768c";
      pen.fillRect((width - wide) * at / (stack.count - 1), height, wide, -Math.max(2, height * share / most));
    });
  }

  stop() {
    [this.isPlaying, this.play.textContent] = [false, "Play"];
  }

  async #playOn() {
    const run = (this.isPlaying = {});
    this.play.textContent = "Pause";
    while (this.isPlaying === run) {
      const { stack, index } = this.position, pause = new Promise((resolve) => setTimeout(resolve, 1000 / (this.display.frame_rate ?? IMAGES_A_SECOND)));
      if (!(await this.chosen({ stack, index: (index + 1) % stack.count })) && this.isPlaying === run) this.stop();
      await pause;
    }
    if (this.display && !this.isPlaying) this.chosen(this.position);
  }
}
