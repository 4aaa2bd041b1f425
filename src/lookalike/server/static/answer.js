// Shows the model's prediction for the query, and how far to trust it. Filters and refinements do not change it.

import { go } from "./address.js";
import { nameOf, pictureOf } from "./cards.js";
import { button, byId, counted, element, isNarrow, percent, redraw } from "./dom.js";
import { COLOURS, classColour, className, hasFindings, hasNumbers, info, partsOf } from "./info.js";

export const LEVEL = 0.9;
const CLASSES_IN_SIGHT = 4, MOST_NAMED = 10, MOST_RANGES = 5;

const hint = (text) => text && element("p", { className: "hint" }, text);
const heading = (title, text) => element("div", { className: "bar" }, element("h2", { id: "answer-title" }, title), hint(text));

function listed(names, { probabilities }) {
  const rest = names.length > MOST_NAMED ? `, and ${names.length - MOST_NAMED} more` : "";
  return names.slice(0, MOST_NAMED).map((name) => `${className(name)} (${percent(probabilities[name])})`).join(", ") + rest;
}

function tile(name, probability, cases) {
  const bar = element("span", { style: { width: `${100 * probability}%`, background: classColour(name) ?? COLOURS[0] } });
  const pictures = cases.map((one) => button(
    element("img", { src: pictureOf(one), alt: `Compare with ${nameOf(one)}, ${className(name)}` }),
    { key: `nearest ${name} ${one.id}`, title: nameOf(one), onclick: () => go({ open: one.id }) },
  ));
  return element(
    "li",
    {},
    element("div", { className: "likelihood" }, element("span", {}, className(name)), element("b", {}, percent(probability)), element("div", { className: "meter" }, bar)),
    element("div", { className: "nearest" }, ...pictures, !cases.length && element("small", {}, "The gallery has no other case of it.")),
  );
}

const firstFew = (texts) => texts.slice(0, MOST_RANGES).join(", ") + (texts.length > MOST_RANGES ? ` and ${texts.length - MOST_RANGES} more` : "");

/** Format ascending numbers as ranges, such as "3–5, 9". The page counts a case's images from 1. */
function ranges(numbers) {
  const starts = numbers.filter((number, place) => numbers[place - 1] !== number - 1), ends = numbers.filter((number, place) => numbers[place + 1] !== number + 1);
  const texts = starts.map((start, place) => (start === ends[place] ? `${start + 1}` : `${start + 1}–${ends[place] + 1}`));
  return firstFew(texts);
}

function framesInWords(frames) {
  if (!frames) return "";
  const inWords = (numbers, spans) => {
    const where = spans ? `at ${firstFew(spans.map((span) => `${[...new Set(span)].join("–")} s`))}` : `${ranges(numbers)}, counted from 1`;
    return `${numbers.length} of ${frames.count} frames (${where})`;
  };
  const shown = Object.entries(frames.shown_in).map(([name, numbers]) => `${className(name)} in ${inWords(numbers, frames.shown_at?.[name])}`);
  const unfamiliar = frames.unfamiliar.length ? ` Unlike the training images: ${inWords(frames.unfamiliar)}.` : "";
  return (shown.length ? `The model sees ${shown.join(", and ")}.` : `Nothing stands out in the ${frames.count} frames.`) + unfamiliar;
}

/**
 * The notes on how far to trust the prediction. A phone folds them away to keep the results in sight, except for the
 * warning that the model is not calibrated.
 */
function basis(notes) {
  const title = notes.some((note) => note.includes("not calibrated")) ? `${hasNumbers() ? "This value is" : "These probabilities are"} not calibrated` : "How far to trust this";
  return element("details", { className: "basis", open: !isNarrow() }, element("summary", { key: "basis" }, title), hint(notes.join(" ")));
}

/** Give a score and its threshold in percent, with as many digits as it takes to tell them apart. */
function apart(score, threshold) {
  const texts = (digits) => [score, threshold].map((value) => `${Number((100 * value).toPrecision(digits))}%`);
  return [2, 3, 4, 5].map(texts).find(([first, second]) => first !== second && second !== "100%") ?? texts(6);
}

/** The decision at the model's operating point, as a verdict and its reason. */
function decisionInWords({ operating_point: point }) {
  if (!point) return [];
  const names = point.classes.length > MOST_RANGES ? `any of ${point.classes.length} ${hasFindings() ? "findings" : "classes"}` : point.classes.map(className).join(" or ");
  if (point.score === null) return [`${point.positive ? "Counts as positive" : "No decision"} for ${names}.`, "The model can neither clear nor confirm an image that is unlike its training images."];
  const [[rate, level]] = Object.entries(point.chosen_for), [score, threshold] = apart(point.score, point.threshold);
  const separately = point.findings ? ` At their separate thresholds, ${point.findings.length ? `these findings are positive: ${point.findings.map(className).join(", ")}` : "no finding is positive"}.` : "";
  return [
    `${point.positive ? "Positive" : "Negative"} for ${names}.`,
    `The probability is ${score}, and the threshold for a ${rate} of ${Number((100 * level).toFixed(2))}% is ${threshold}.${separately}`,
  ];
}

function decision(answer) {
  const [verdict, reason] = decisionInWords(answer);
  return Boolean(verdict) && element("p", { id: "decision", className: answer.operating_point.positive ? "warning" : "" }, element("b", {}, verdict), ` ${reason}`);
}

const withoutPrediction = (answer) => (answer.operating_point ? [heading("No prediction"), decision(answer)] : []);

function differential({ answer, by_class }) {
  const { probabilities, differential: possible, grade } = answer, further = possible.slice(CLASSES_IN_SIGHT);
  const tiles = (names) => element("ul", { className: "classes" }, ...names.filter((name) => by_class[name]).map((name) => tile(name, probabilities[name], by_class[name])));
  const ruledOut = Object.keys(probabilities).filter((name) => !possible.includes(name)).sort((a, b) => probabilities[b] - probabilities[a]);
  const meaning = `With each one’s probability and nearest cases. The list is made to hold ${hasFindings() ? "a finding that is there" : "the true class"} ${100 * LEVEL}% of the time${answer.frames ? " for a single frame" : ""}.`;
  const isOvertaken = probabilities[ruledOut[0]] > probabilities[possible.at(-1)];
  const rest = ruledOut.length && `Not on the list: ${listed(ruledOut, answer)}.${isOvertaken ? " Each class has a threshold of its own." : ""}`;
  return [
    decision(answer),
    heading("Differential", possible.length ? meaning : "No finding is likely."),
    Boolean(answer.frames) && element("p", { className: "frames" }, framesInWords(answer.frames)),
    tiles(possible.slice(0, CLASSES_IN_SIGHT)),
    further.length > 0 && element("details", {}, element("summary", { key: "further" }, `Also on the list: ${listed(further, answer)}`), tiles(further)),
    hint([grade !== null && `The expected grade is ${grade.toFixed(1)}.`, rest].filter(Boolean).join(" ")),
    basis(answer.notes),
  ];
}

/** A predicted number with its interval, whose ends get as many decimals as the server gave the number. */
function valueInWords({ predicted, low, high }) {
  const rounded = (end) => end.toFixed(predicted.split(".")[1]?.length ?? 0);
  return [predicted, low === null ? "" : ` (${100 * LEVEL}% interval: ${rounded(low)} to ${rounded(high)})`];
}

function predictedValue({ answer }) {
  const [value, interval] = valueInWords(answer);
  return [heading("Predicted value"), element("p", { id: "value" }, element("b", {}, value), interval), basis(answer.notes)];
}

function tally(neighbours) {
  const counts = Map.groupBy(neighbours.flatMap(({ label }) => partsOf(label)), (part) => part);
  const words = [...counts].sort(([, a], [, b]) => b.length - a.length).map(([part, own]) => `${className(part)} (${own.length})`);
  return words.length ? [heading("Labels nearby", `A count, and no probability. ${info.classes.length ? "For those, run “lookalike predict” once with this run, and reload." : "This model learned no classes."}`), element("p", {}, `Among the ${counted(neighbours.length, "nearest case")}: ${words.join(", ")}.`)] : [];
}

export function answerInWords({ answer }) {
  if (!answer || answer.unfamiliar) return "";
  if (hasNumbers()) return `Predicted value: ${valueInWords(answer).join("")}.`;
  return answer.differential.length ? `${decisionInWords(answer)[0] ?? ""} Differential: ${listed(answer.differential, answer)}. ${framesInWords(answer.frames)}`.trim() : "";
}

/**
 * Show the prediction. The neighbours' labels are counted only for a plain search, since a filtered or refined list
 * reflects what the user asked for.
 */
export function showAnswer(found, isPlain) {
  const content = !found ? [] : found.answer?.unfamiliar ? withoutPrediction(found.answer) : found.answer ? (hasNumbers() ? predictedValue : differential)(found) : isPlain ? tally(found.neighbours) : [];
  byId("unfamiliar").hidden = !(found?.unfamiliar || found?.answer?.unfamiliar);
  byId("answer").hidden = !content.length;
  redraw(byId("answer"), content);
}
