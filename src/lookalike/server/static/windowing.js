// The window controls of one image. They change how it is shown, and not what the model saw.

import { capitalised, element } from "./dom.js";

const USUAL = "as the model sees it", OWN = "your own";

const rounded = ({ low, high }, value) => (high - low > 200 ? Math.round(value) : Number(value.toPrecision(3)));

/** Describe the window `value` of an image with these `tones`, or by default the window that the model sees. */
export function windowInWords(tones, value = null, name = USUAL) {
  const [centre, width] = tones ? (value ?? [tones.centre, tones.width]).map((own) => rounded(tones, own)) : [];
  if (tones?.may_vary && !value) return `Window: each image’s own (${name}). The middle one has centre ${centre}, width ${width}.`;
  return tones ? `Window: centre ${centre}, width ${width} (${name}).` : "";
}

export class Windowing {
  /** The chosen window as centre and width, or null for the image's default window. */
  value = null;

  constructor(row, changed) {
    [this.row, this.select, this.sliders] = [row, row.querySelector("select"), [...row.querySelectorAll("input")]];
    this.select.onchange = () => {
      this.set(this.select.value === OWN ? this.#fromSliders() : this.tones.presets[this.select.value] ?? null);
      changed();
    };
    this.sliders.forEach((slider, which) => {
      slider.oninput = () => {
        this.select.value = OWN;
        this.set(this.#shown().with(which, this.#fromSliders()[which]));
        changed();
      };
    });
  }

  /** A window that was chosen stays for the next image of the same kind. */
  offer(tones) {
    const stays = this.tones && tones && this.tones.low === tones.low && this.tones.high === tones.high, chosen = this.select.value;
    this.tones = tones;
    this.row.hidden = !tones;
    if (!stays) this.value = null;
    if (!tones) return;
    const options = [USUAL, ...Object.keys(tones.presets), OWN];
    this.select.replaceChildren(...options.map((value) => element("option", { value, selected: stays && value === chosen }, capitalised(value))));
    this.set(this.value);
  }

  set(value) {
    this.value = value;
    const { low, high } = this.tones, [centre, width] = this.#shown();
    // The width's slider is logarithmic, since 80 and 2,000 are both common.
    Object.assign(this.sliders[0], { min: low, max: high, step: (high - low) / 800 }).value = centre;
    Object.assign(this.sliders[1], { min: Math.log((high - low) / 400), max: Math.log(2 * (high - low)), step: 0.05 }).value = Math.log(width);
    [centre, width].forEach((own, which) => { this.sliders[which].ariaValueText = this.sliders[which].nextElementSibling.textContent = rounded(this.tones, own); });
  }

  inWords() {
    return windowInWords(this.tones, this.value, this.select.value);
  }

  #shown() {
    return this.value ?? [this.tones.centre, this.tones.width];
  }

  #fromSliders() {
    return [Number(this.sliders[0].value), Math.exp(this.sliders[1].value)].map((value) => rounded(this.tones, value));
  }
}
