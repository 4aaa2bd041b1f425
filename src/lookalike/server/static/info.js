// What is known of the gallery, and how its classes are named and coloured.

import { getJson } from "./api.js";
import { element, plain } from "./dom.js";

// Okabe and Ito's colours come first, since readers with a colour deficiency can tell them apart.
export const COLOURS = [
  "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#332288", "#8c6d31",
  "#882255", "#999933", "#44aa99", "#ee3377", "#117733", "#aa44dd", "#222222", "#d4c21a",
];
export const NO_COLOUR = "#b4bcc6", NO_FINDING = "No Finding";
export const SUBSPACE_MEANINGS = { diagnosis: "judged from the image, not its label", content: "shapes and structures", appearance: "colour and texture" };

// A label that is only a number gets a noun in front, since it would otherwise read as a rank or a count.
const NOUNS = { classes: "Class", grades: "Grade", findings: "Finding", numbers: "Value" };

export let info = null, labels = null;
/** A counter that rises whenever the cases may have changed, so that views redraw them. */
export let revision = 0;
let classNames = new Map(), changed = () => {};

export const watchInfo = (show) => { changed = show; };
export const hasFindings = () => info.label_kind === "findings";
export const hasGroups = () => "group" in info.filters;
export const hasNumbers = () => info.label_kind === "numbers";

export async function refreshInfo() {
  const fresh = await getJson("info"), edits = fresh.can_edit ? await getJson("labels") : null;
  if (JSON.stringify([fresh, edits]) === JSON.stringify([info, labels])) return;
  [info, labels, classNames] = [fresh, edits, new Map(Object.entries(fresh.class_names))];
  revision++;
  changed();
}

/** The classes or findings that a label says are present. A finding that ends in "?" is unknown. */
export function partsOf(label) {
  if (!label || !hasFindings()) return label ? [label] : [];
  const present = label.split("|").filter((part) => !part.endsWith("?"));
  return present.length ? present : ["No known finding"];
}

const nameOf = (part) => classNames.get(part) ?? (/^-?[\d.]+$/.test(part) ? `${NOUNS[info.label_kind]} ${plain(part)}` : part);
export const className = (label) => partsOf(label).map(nameOf).join(", ") || "No label";
const fullName = (label) => classNames.get(label) ?? label;
const groupsInWords = () => info.group_noun.split(" or ").map((noun) => ({ series: "series", study: "studies" })[noun] ?? `${noun}s`).join(" or ");
/** Give a note from the server the page's word for a group, and the full names of the classes that open it or follow a colon. */
export const inPageWords = (note) => note
  .replace("patient or group", info.group_noun)
  .replace("patients or groups", groupsInWords)
  .replace(/(?<=: .*)(?<=: |, | and )[^,:]+?(?=,| and |\.(?: |$))/g, fullName)
  .replace(/(?<=^The class(?:es)? ).+(?= can never be ruled out)/, (labels) => labels.split(/(, | and )/).map(fullName).join(""));
export const columnName = (column) => (column === "group" ? info.group_noun : column);
export const valueName = (column, value) => (column === "label" ? className(value) : plain(value) || "(blank)");

/** A class's colour, or null if there are more classes than colours. */
export function classColour(name) {
  const classes = [...new Set([...info.classes, ...(info.filters.label ?? [])])].filter((one) => one && one !== NO_FINDING);
  return classes.length > COLOURS.length ? null : COLOURS[classes.indexOf(name)] ?? NO_COLOUR;
}

export const dot = (colour) => colour && element("span", { className: "dot", style: { background: colour } });
/** The range that a number lies in. The name of each range but the lowest begins with its lower bound. */
const rangeOf = (label) => (Number.isNaN(Number(label)) ? label : info.classes.findLast((name) => !(parseFloat(name) > Number(label))));
export const classDots = (label) => partsOf(label).map((part) => dot(classColour(hasNumbers() ? rangeOf(part) : part)));
