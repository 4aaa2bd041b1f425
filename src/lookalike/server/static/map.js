// The map of the gallery.

import { ARROWS, byId, className, element, partsOf, place, request } from "./page.js";

const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000", "#8c6d31"], OTHERS = "#bbbbbb";
const MARGIN = 0.03;
const canvas = byId("map"), colours = new Map();
let points = [], current = null;

export function watchMap(chosen) {
  // Anew at each opening, since the gallery may have grown.
  const show = () => byId("gallery-map").open && load().catch((error) => { byId("map-status").textContent = error.message; });
  byId("gallery-map").ontoggle = show;
  show();
  canvas.onpointermove = canvas.onpointerdown = (event) => pointAt(nearest(points, ...place(event, canvas)));
  canvas.onclick = () => current && chosen(current.id);
  canvas.onkeydown = (event) => {
    if (event.key === "Enter" && current) chosen(current.id);
    if (!ARROWS[event.key]) return;
    event.preventDefault();
    const [right, down] = ARROWS[event.key], { x, y } = current ?? { x: 0.5, y: 0.5 };
    const ahead = points.filter((point) => (point.x - x) * right + (point.y - y) * down > 0.01);
    pointAt(nearest(ahead, x, y) ?? current);
  };
}

async function load() {
  byId("map-status").textContent = "Laying out the gallery…";
  const inset = (value) => MARGIN + value * (1 - 2 * MARGIN), counts = new Map();
  points = (await (await request("map")).json()).map((point) => ({ ...point, x: inset(point.x), y: inset(point.y) }));
  for (const part of points.flatMap(({ label }) => partsOf(label))) counts.set(part, (counts.get(part) ?? 0) + 1);
  const commonest = [...counts.keys()].sort((a, b) => counts.get(b) - counts.get(a)).slice(0, COLOURS.length);
  colours.clear();
  commonest.forEach((label, index) => colours.set(label, COLOURS[index]));
  // A case with several findings takes the rarest that has a colour.
  for (const point of points) point.colour = colours.get(commonest.findLast((one) => partsOf(point.label).includes(one)));
  const entries = [...colours, ...(points.every(({ colour }) => colour) ? [] : [["others", OTHERS]])];
  byId("legend").replaceChildren(...entries.map(([label, colour]) => {
    const dot = element("span");
    dot.style.background = colour;
    return element("li", {}, dot, className(label));
  }));
  pointAt(null);
}

function nearest(among, x, y) {
  const distance = (point) => Math.hypot((point.x - x) * canvas.width, (point.y - y) * canvas.height);
  return among.reduce((best, point) => (best && distance(best) <= distance(point) ? best : point), null);
}

function pointAt(point) {
  if (!points.length || (point && point === current)) return;
  current = point;
  byId("map-status").textContent = `${points.length.toLocaleString()} cases, similar ones close together. `
    + (point ? `This one: ${className(point.label) ?? "no label"}. Click it, or press Enter, to search by it.` : "Point at one, or use the arrow keys.");
  if (point) Object.assign(byId("map-preview"), { src: `api/cases/${point.id}/preview`, hidden: false });
  const pen = canvas.getContext("2d");
  pen.clearRect(0, 0, canvas.width, canvas.height);
  for (const one of points) circle(pen, one, 4, one.colour ?? OTHERS).fill();
  if (point) circle(pen, point, 10, "black").stroke();
}

function circle(pen, { x, y }, radius, colour) {
  Object.assign(pen, { fillStyle: colour, strokeStyle: colour, lineWidth: 2 }).beginPath();
  pen.arc(x * canvas.width, y * canvas.height, radius, 0, 2 * Math.PI);
  return pen;
}
