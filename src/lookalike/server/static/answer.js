// Shows the model's prediction for the query, and how far to trust it. Filters and sliders do not change it.

import { CLOSED, go } from "./address.js";
import { routeTo } from "./api.js";
import { nameOf, pictureOf } from "./cards.js";
import { button, byId, counted, element, isNarrow, percent, redraw } from "./dom.js";
import { COLOURS, classColour, className, hasFindings, hasNumbers, info, partsOf } from "./info.js";
import { QUERY } from "./query.js";

export const LEVEL = 0.9;
const ROWS_IN_SIGHT = { phone: 3, fewest: 4, most: 7 }, MOST_NAMED = 10, MOST_RANGES = 5;

const isCaution = (note) => ["Do not rely", "The model was trained on this very image"].some((opening) => note.startsWith(opening));
const hint = (text) => text && element("p", { className: "hint" }, text);
const heading = (title, text) => element("div", { className: "bar" }, element("h2", { id: "answer-title" }, title), hint(text));

function listed(names, { probabilities }) {
  const rest = names.length > MOST_NAMED ? `, and ${names.length - MOST_NAMED} more` : "";
  return names.slice(0, MOST_NAMED).map((name) => `${className(name)} (${percent(probabilities[name])})`).join(", ") + rest;
}

const whyButton = (name, title) => button("Why?", {
  key: `why ${name}`, ariaLabel: `Why? Show where the model sees ${title}`, title: "Show the regions of the query that speak for this", onclick: () => go({ ...CLOSED, look: QUERY, why: name }),
});

function row(name, { found: { answer, by_class }, mask }) {
  const probability = answer.probabilities[name], isPossible = answer.differential.includes(name);
  const bar = element("span", { style: { width: `${100 * probability}%`, background: classColour(name) ?? COLOURS[0] } });
  const pictures = by_class[name]?.map((one) => button(
    element("img", { src: routeTo(...pictureOf(one, mask)), alt: `Compare with ${nameOf(one)}, ${className(name)}` }),
    { key: `nearest ${name} ${one.id}`, title: nameOf(one), onclick: () => go({ open: one.id }) },
  ));
  return element(
    "li",
    { className: isPossible ? "possible" : "" },
    element("span", { className: "class" }, className(name)),
    element("b", {}, percent(probability)),
    element("div", { className: "meter" }, bar),
    element("span", { className: "verdict" }, isPossible ? element("mark", {}, "Cannot be ruled out") : element("small", {}, "Unlikely, but possible")),
    element("div", { className: "nearest" }, ...(pictures ?? []), pictures?.length === 0 && element("small", {}, "No example")),
    whyButton(name, className(name)),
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
  const unfamiliar = frames.unfamiliar.length ? ` Unlike the training images: ${inWords(frames.unfamiliar, frames.unfamiliar_at)}.` : "";
  return (shown.length ? `The model sees ${shown.join(", and ")}.` : `Nothing stands out in the ${frames.count} frames.`) + unfamiliar;
}

/** The notes that must be read before the prediction itself. */
const cautions = ({ notes }) => notes.some(isCaution) && element("p", { id: "cautions", className: "warning" }, notes.filter(isCaution).join(" "));

/**
 * The notes on how far to trust the prediction, without its cautions. A phone folds them away to keep the results in
 * sight, under a line that says if the model is not calibrated.
 */
function basis(all) {
  const notes = all.filter((note) => !isCaution(note));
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

export const likeliestFirst = ({ probabilities }) => Object.keys(probabilities).sort((a, b) => probabilities[b] - probabilities[a]);

/** All classes in one list, the likeliest first. The end of a long list is folded, under a line that says what it holds. */
function classList(search) {
  const { answer } = search.found, { differential: possible, grade } = answer, names = likeliestFirst(answer), noun = hasFindings() ? "finding" : "class";
  const needed = names.findLastIndex((name) => possible.includes(name)) + 1;
  const inSight = isNarrow() ? ROWS_IN_SIGHT.phone : Math.min(ROWS_IN_SIGHT.most, Math.max(ROWS_IN_SIGHT.fewest, needed));
  const folded = names.slice(inSight), alsoPossible = folded.filter((name) => possible.includes(name));
  const rows = (part, start) => element("ol", { className: "classes", start }, ...part.map((name) => row(name, search)));
  const ruledOut = !alsoPossible.length ? "" : alsoPossible.length < folded.length ? `, of which ${alsoPossible.length} cannot be ruled out` : ", which cannot be ruled out";
  const foldedTitle = `${folded.length} less likely ${folded.length > 1 ? `${noun}${hasFindings() ? "s" : "es"}` : noun}${ruledOut}`;
  const examples = !search.filters.length ? "" : search.options.where.some((one) => one.startsWith("label")) ? " that pass your filters, except the filter by label" : " that pass your filters";
  const often = `about ${10 * LEVEL} of 10`, promise = hasFindings() ? `Of the findings that are really present, ${often} get on it` : `For ${often} new ${answer.frames ? "frames" : "cases"}, the true class is on it`;
  const meaning = `“Cannot be ruled out” marks a shortlist of what to consider. ${promise}${answer.frames && hasFindings() ? " in a single frame" : ""}.`;
  const unmarked = possible.length < names.length && `A ${noun} without the mark is still possible.`;
  const thresholds = unmarked && possible.length && `Each ${noun} has its own threshold for the mark, which is low if the model easily misses it. So one can be marked while another that is as likely, or likelier, is not.`;
  return [
    decision(answer),
    heading("The model’s prediction", possible.length ? `The small pictures are the most similar cases of each ${noun}${examples}.` : "No finding is likely."),
    cautions(answer),
    Boolean(answer.frames) && element("p", { className: "frames" }, framesInWords(answer.frames)),
    rows(names.slice(0, inSight), 1),
    folded.length > 0 && element("details", { className: "folded" }, element("summary", { key: "further" }, foldedTitle), rows(folded, inSight + 1)),
    grade !== null && hint(`The expected grade is ${grade.toFixed(1)}.`),
    basis([meaning, unmarked, thresholds, ...answer.notes].filter(Boolean)),
  ];
}

/** A predicted number with its interval, whose ends get as many decimals as the server gave the number. */
function valueInWords({ predicted, low, high }) {
  const rounded = (end) => end.toFixed(predicted.split(".")[1]?.length ?? 0);
  return [predicted, low === null ? "" : ` (${100 * LEVEL}% interval: ${rounded(low)} to ${rounded(high)})`];
}

function predictedValue({ found: { answer } }) {
  const [value, interval] = valueInWords(answer);
  return [heading("Predicted value"), cautions(answer), element("p", { id: "value" }, element("b", {}, value), interval, " ", whyButton("value", "a high or low value")), basis(answer.notes)];
}

function tally(neighbours) {
  const counts = Map.groupBy(neighbours.flatMap(({ label }) => partsOf(label)), (part) => part);
  const words = [...counts].sort(([, a], [, b]) => b.length - a.length).map(([part, own]) => `${className(part)} (${own.length})`);
  return words.length ? [heading("Labels of the similar cases", `This is a count, and not a probability. ${info.classes.length ? "For probabilities, run “lookalike predict” once with this run, and reload." : "This model learned no classes."}`), element("p", {}, `Among the ${counted(neighbours.length, "similar case")}: ${words.join(", ")}.`)] : [];
}

export function answerInWords(answer) {
  if (!answer) return "";
  if (answer.unfamiliar) return `No prediction. ${decisionInWords(answer).join(" ")}`.trim();
  if (hasNumbers()) return `Predicted value: ${valueInWords(answer).join("")}.`;
  const possible = `Cannot be ruled out: ${answer.differential.map(className).join(", ") || "nothing"}.`;
  const others = answer.differential.length < Object.keys(answer.probabilities).length && "What is not on that list is unlikely, but possible.";
  return [`Prediction: ${listed(likeliestFirst(answer), answer)}.`, possible, others, ...decisionInWords(answer), framesInWords(answer.frames)].filter(Boolean).join(" ");
}

/**
 * Show the prediction of a finished search, or none. The results' labels are counted only for a plain search, since a
 * filtered or steered list reflects what the user asked for.
 */
export function showAnswer(search) {
  const answer = search?.found.answer, isPlain = search && !search.filters.length && !search.steering.length;
  const content = answer?.unfamiliar ? withoutPrediction(answer) : answer ? (hasNumbers() ? predictedValue : classList)(search) : isPlain ? tally(search.found.neighbours) : [];
  byId("answer").hidden = !content.length;
  byId("answer").classList.toggle("filtered", Boolean(search?.filters.length));
  redraw(byId("answer"), content);
}
