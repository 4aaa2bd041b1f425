// A case as a small picture with its label.

import { CLOSED, go, link, toQuery } from "./address.js";
import { caseRoute, routeTo } from "./api.js";
import { button, capitalised, clamp, element, plain } from "./dom.js";
import { classDots, className, info } from "./info.js";
import { tick } from "./selection.js";

const SIDE = 320;
let hasShape = false;

export const previewOf = (id) => routeTo(caseRoute(id, "/preview"));
export const nameOf = (one) => one.name ?? `case ${one.id.slice(0, 6)}`;
/** The file and the place in it for a video's frame or a slide's tile, and otherwise only the name. */
export function nameInParts(one) {
  const name = nameOf(one), tile = one.tile && name.match(/^(.*) at (\d+), (\d+)$/);
  return tile ? [tile[1], `tile at x\u00a0${tile[2]}, y\u00a0${tile[3]}`] : name.match(/^(.*), (frame at [\d.]+ s)$/)?.slice(1) ?? [name];
}

export const columnsOf = (one) => Object.entries(one.columns).filter(([, value]) => value).map(([name, value]) => `${name}: ${plain(value)}`);
/** A hashed id, such as patient-3f9a, already says what it is. */
const groupInWords = ({ group }) => (/^(patient|study|series)-/.test(group) ? group : `${info.group_noun}: ${group}`);
export const factsInWords = (one) => [one.group && one.group !== nameInParts(one)[0] && groupInWords(one), ...columnsOf(one)].filter(Boolean).join(" · ");

/** The route and the parameters of a case's picture. For a search result, it is the image that matched. */
export function pictureOf(one, mask = null) {
  const number = one.best_image ?? null;
  return mask || number !== null ? [caseRoute(one.id, "/image"), { mask, number, side: SIDE }] : [caseRoute(one.id, "/preview")];
}

/** Open a case by itself in the viewer. */
export const look = (one) => go({ ...CLOSED, look: one.id, image: one.best_image });

/** The first picture gives all cards their shape, since a gallery's images mostly share one. */
function takeShape({ target }) {
  if (!hasShape) document.documentElement.style.setProperty("--shape", clamp(target.naturalWidth / target.naturalHeight, 0.8, 1.5));
  hasShape = true;
}

/** Make a case's card. `open` says what a click on it does: "search" by it, "compare" it with the query, "look", or call it. */
export function card(one, { open = "search", rank = null, mask = null, lines = [], below = null, isLabelled = true } = {}) {
  const name = nameOf(one), content = [
    element("img", { loading: open === "search" ? "lazy" : "eager", src: routeTo(...pictureOf(one, mask)), alt: "", onload: takeShape }),
    element("span", { className: "badges" }, rank && element("span", {}, String(rank)), one.kind !== "image" && element("span", { className: "kind" }, capitalised(one.kind))),
    isLabelled && element("b", {}, ...classDots(one.label), className(one.label)),
    ...nameInParts(one).map((part) => element("small", {}, part)),
    ...lines.filter(Boolean).map((text) => element("small", { className: "wraps" }, text)),
  ];
  const properties = { className: "open", key: `open ${one.id}`, title: `${name}\n${factsInWords(one)}`.trim() };
  const onclick = () => (typeof open === "function" ? open() : open === "look" ? look(one) : go({ open: one.id }));
  const face = open === "search" ? link(() => toQuery({ case: one.id }), properties, ...content) : element("button", { ...properties, type: "button", onclick }, ...content);
  const enlarge = button("Enlarge", { className: "enlarge", key: `enlarge ${one.id}`, ariaLabel: `Enlarge ${name}`, onclick: () => look(one) });
  const made = element("li", { className: `card ${one.kind}` }, face, element("div", { className: "over" }, enlarge), tick(one.id, name), below);
  made.dataset.id = one.id;
  return made;
}
