// A whole slide to pan and zoom: a coarse overview, with the visible part drawn over it at the screen's resolution.

import { coalesced, getBlob } from "./api.js";
import { clamp } from "./dom.js";
import { caseRoute } from "./query.js";

const OVERVIEW_SIDE = 1200, LONGEST_SIDE = 2400, SMALLEST_MARK = 12;

export class SlideView {
  #layers = [];

  /** `slide` is as the server describes it, and `number` one of the case's tiles on it. */
  constructor(camera, slide, id, number) {
    Object.assign(this, { camera, slide });
    const load = async (layer, box, side) => {
      this.#layers[layer] = { box, image: await createImageBitmap(await getBlob(caseRoute(id, "/slide"), { box, side, number })) };
      camera.redraw();
    };
    this.sharpen = coalesced(async () => {
      const box = camera.view.map((value, side) => clamp(Math[side < 2 ? "floor" : "ceil"](value), 0, camera.world[side % 2]));
      const side = clamp(Math.round(Math.max(...camera.rectangle(box).slice(2)) * devicePixelRatio), 16, LONGEST_SIDE);
      if (camera.zoom > 1 && String(box) !== String(this.#layers[1]?.box)) await load(1, box, side);
      if (!this.#layers[0]) await load(0, [0, 0, slide.width, slide.height], OVERVIEW_SIDE);
    });
  }

  draw(pen) {
    this.#layers.forEach(({ image, box }) => pen.drawImage(image, ...this.camera.rectangle(box)));
  }

  /** A box's rectangle on the screen, enlarged if needed so that it can be seen and clicked when zoomed out. */
  #onScreen(box) {
    const [left, top, width, height] = this.camera.rectangle(box), grow = Math.max(0, SMALLEST_MARK - width) / 2;
    return [left - grow, top - grow, width + 2 * grow, height + 2 * grow];
  }

  /** A mark has a `box` and perhaps a `rank`. `own` is the box of the tile that is explained. */
  drawMarks(pen, marks, own) {
    Object.assign(pen, { font: "bold 12px sans-serif", textBaseline: "bottom" });
    for (const { box, rank } of [...marks.filter((one) => String(one.box) !== String(own)), marks.find((one) => String(one.box) === String(own)) ?? { box: own }]) {
      const [left, top, width, height] = this.#onScreen(box), isOwn = String(box) === String(own), colour = isOwn ? "#00382a" : "#0050c8";
      Object.assign(pen, { strokeStyle: colour, fillStyle: colour, lineWidth: isOwn ? 3 : 2 }).strokeRect(left, top, width, height);
      if (!rank || left + width < 0 || top + height < 0) continue;
      // A mark that reaches beyond the view's upper or left edge keeps its number in sight.
      const [x, y] = [Math.max(left, 1), Math.max(top, 15)];
      pen.fillRect(x - 1, y - 15, pen.measureText(rank).width + 8, 15);
      Object.assign(pen, { fillStyle: "white" }).fillText(rank, x + 3, y - 1);
    }
  }

  isAt(box, [x, y]) {
    const [left, top, width, height] = this.#onScreen(box);
    return x >= left && x <= left + width && y >= top && y <= top + height;
  }
}
