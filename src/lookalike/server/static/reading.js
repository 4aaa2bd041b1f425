// One case by itself in a viewer, with its facts and its label. For the query, it also shows the map of a prediction.

import { afterPause, once, untilSettled } from "./actions.js";
import { CLOSED, go, state, toQuery } from "./address.js";
import { likeliestFirst } from "./answer.js";
import { getJson, latest } from "./api.js";
import { factsInWords } from "./cards.js";
import { closesByAddress, setOpen } from "./dialogs.js";
import { byId, element, percent, redraw, whenChanged } from "./dom.js";
import { HeatMap, styleChoice } from "./heat.js";
import { className, hasNumbers, info, labels, revision } from "./info.js";
import { labelForm } from "./labelling.js";
import { outline } from "./outlining.js";
import { QUERY, asking, currentQuery } from "./query.js";
import { predictionInWords, warningsOf } from "./record.js";
import { saveSheet } from "./sheet.js";
import { ownFrame } from "./steps.js";
import { Viewer } from "./viewer.js";

const dialog = byId("reading");
export const viewer = new Viewer(byId("single"), "case");
const style = styleChoice(byId("evidence-style"), () => viewer.redraw());
/** The search whose query is on show, if it is. */
let search = null;
/** The ids of the cases that Previous and Next lead to. They stay the same while labelled cards leave the list. */
let siblings = [];
let explained = null;

function legend(name, { from_preview }) {
  const meaning = hasNumbers() ? "Yellow marks the regions that raise the predicted value most, and blue those that lower it." : `Yellow marks the regions that speak most for ${className(name)}, and blue those that speak against it.`;
  const source = from_preview ? " The original file is not available, so the map is made from the preview." : "";
  return `${meaning} A thicker line or a stronger colour means more. The map is a hint, and does not outline a finding: the prediction also uses the image as a whole.${source}`;
}

const load = latest(async (signal, subject, name, number) => {
  const key = JSON.stringify([subject.key ?? subject.id, name]), isNew = key !== explained;
  if (isNew) viewer.explain(null);
  byId("reading-facts").textContent = "";
  try {
    await viewer.open(subject, signal);
  } finally {
    if (!signal.aborted) redraw(byId("reading-label"), [labels && viewer.facts && labelForm(`reading ${subject.id}`, () => [subject.id], { isLabelShown: true })]);
  }
  byId("reading-facts").textContent = viewer.facts ? factsInWords(viewer.facts) : "";
  if (name === undefined) {
    explained = key;
    return viewer.show(isNew ? number : null);
  }
  if (viewer.display.images === 1) viewer.show();
  const evidence = await getJson(...asking(subject, "evidence", { signal })({ name, number })), map = new HeatMap(evidence.map, evidence.box);
  viewer.show(isNew ? evidence.image : null);
  const explanation = { number: evidence.image, shares: evidence.parts, draw: (pen, onScreen) => map.draw(pen, onScreen, style()) };
  viewer.explain(explanation, legend(name, evidence), isNew ? evidence.image : undefined);
  explained = key;
});
const loadIfChanged = whenChanged((subject, name, number) => load(subject, name, number));

const drawChoices = whenChanged((answer) => {
  const names = answer ? likeliestFirst(answer) : [];
  const choices = hasNumbers() ? [["value", "the predicted value"]] : names.map((name) => [name, `${className(name)} (${percent(answer.probabilities[name])})`]);
  byId("evidence").replaceChildren(...[["", "no prediction"], ...choices].map(([value, text]) => element("option", { value }, text)));
  byId("evidence").parentNode.hidden = !answer || answer.unfamiliar;
});

function showSiblings() {
  const cards = [...document.querySelectorAll("main > section:not([hidden]) .card[data-id]")], own = cards.find(({ dataset }) => dataset.id === state.look);
  if (!siblings.includes(state.look)) siblings = cards.filter((card) => card.parentNode === own?.parentNode).map(({ dataset }) => dataset.id);
  for (const [id, step] of [["previous-case", -1], ["following-case", 1]]) {
    const onclick = () => go({ ...CLOSED, look: siblings.at((siblings.indexOf(state.look) + step) % siblings.length) }, { replace: true });
    Object.assign(byId(id), { hidden: siblings.length < 2, onclick });
  }
}

/** Show or close the case that the address names. `shown` is the search that is on the screen, if there is one. */
export function showReading(shown) {
  const isQuery = state.look === QUERY, subject = isQuery ? currentQuery() : state.look && { id: state.look };
  search = isQuery ? shown : null;
  setOpen(dialog, Boolean(subject));
  if (!subject) {
    [siblings, explained] = [[], null];
    load.abort();
    loadIfChanged.forget();
    if (viewer.subject) viewer.close();
    return;
  }
  showSiblings();
  drawChoices(search?.found.answer);
  byId("reading-title").textContent = state.why ? "Why this prediction?" : isQuery ? "The query" : "Case";
  byId("evidence").value = state.why ?? "";
  [byId("evidence-style").hidden, byId("reading-label").hidden] = [!state.why, Boolean(state.why)];
  byId("find-similar").hidden = isQuery;
  Object.assign(byId("edit-mask"), { hidden: !info.can_edit || !subject.id, onclick: () => outline({ id: subject.id, best_image: viewer.number }) });
  loadIfChanged(subject, state.why, state.image ? Number(state.image) : null, state.masks, revision);
}

viewer.addEventListener("stepped", afterPause(() => dialog.open && viewer.number !== null && go({ image: viewer.number }, { replace: true }), 200));
viewer.addEventListener("shown", () => {
  const frame = ownFrame(viewer.display);
  byId("find-similar").textContent = frame ? `Search with ${frame}` : "Find similar cases";
});
closesByAddress(dialog);
byId("evidence").onchange = ({ target }) => go({ why: target.value || null, image: null }, { replace: true });
byId("find-similar").onclick = () => go(toQuery({ case: state.look }));
byId("save-case").onclick = once(async () => {
  viewer.steps.stop();
  await untilSettled();
  if (!dialog.open) return;
  const notes = [byId("reading-facts").textContent, ...(search ? [predictionInWords(search), ...warningsOf(search)] : [])];
  saveSheet([viewer.asCell()], { columns: 1, side: 1100, notes, name: "lookalike-case.png" });
});
