// A slider that steps through a case's images, below bars that show how much each image adds to the similarity.

export class Steps {
  constructor(row, chosen) {
    [this.row, this.slider, this.bars] = [row, row.querySelector("input"), row.querySelector("canvas")];
    this.slider.oninput = () => chosen(this.slider.valueAsNumber);
    row.querySelector("button").onclick = () => chosen(this.matched);
  }

  /** `titles` names each image, if the case has several sequences or planes, or is a video. */
  show({ number, matched, count, noun, titles, shares = [] }) {
    this.matched = matched;
    this.row.hidden = count < 2;
    const stackOf = (title) => title.replace(/\d+$/, ""), title = titles?.[number];
    const inStack = titles?.filter((other) => stackOf(other) === stackOf(title)).length;
    const words = title ? `${title[0].toUpperCase()}${title.slice(1)}${stackOf(title) === title ? "" : ` of ${inStack}`}` : `${noun} ${number + 1} of ${count}`;
    Object.assign(this.slider, { max: count - 1, ariaLabel: noun, ariaValueText: words }).value = number;
    this.row.querySelector("output").textContent = words;
    const [width, height] = [600, 40], pen = Object.assign(this.bars, { width, height }).getContext("2d");
    const most = shares.reduce((a, b) => Math.max(a, b), 1e-9), wide = Math.min(14, Math.max(1, 0.8 * width / count));
    shares.forEach((share, index) => {
      pen.fillStyle = index === number ? "#ffffff" : index === matched ? "#ffe100" : "#62768c";
      pen.fillRect((width - wide) * index / (count - 1), height, wide, -Math.max(2, height * share / most));
    });
  }
}
