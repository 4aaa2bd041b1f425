// The controls that steer a search: subspaces, concepts, marked results, and what to rank by.

import { afterPause } from "./actions.js";
import { go, numbersIn, state } from "./address.js";
import { previewOf } from "./cards.js";
import { concepts, keptConcepts, withConcepts } from "./concepts.js";
import { button, byId, capitalised, counted, element, isNarrow, redraw, whenChanged } from "./dom.js";
import { SUBSPACE_MEANINGS, className, hasFindings, hasGroups, info } from "./info.js";
import { reported, showError } from "./notices.js";

const MOST_CASES = 200, EXAMPLES_SHOWN = 6;
const MARKS = { more: "More like", less: "Less like" };

const hasAppearance = () => info.subspaces.length > 1 && info.subspaces.at(-1).name === "appearance";
const trained = () => info.subspaces.slice(0, info.subspaces.length - hasAppearance());
const activeConcepts = () => concepts().filter(({ strength }) => strength);
const signed = (value) => (Number(value) ? `${value > 0 ? "more" : "less"}, ${Math.abs(value)}%` : "off");

/**
 * The parameters that change the similarity itself, and must therefore also be sent with a request for an explanation.
 */
export const focus = () => ({
  appearance: state.appearance,
  weights: numbersIn(state.weights),
  box: numbersIn(state.box),
  mask: state.by_masks,
  gallery_masks: state.by_masks,
  finding: state.finding,
  more_like: state.more,
  less_like: state.less,
  concept: withConcepts(activeConcepts()).concept,
});

export const focusInWords = () => [
  state.box && "a region",
  state.by_masks && "the outlined area",
  state.finding && `the regions that speak for ${className(state.finding)}`,
  state.appearance && `appearance at ${Math.round(100 * state.appearance)}%`,
  state.weights && `subspaces weighted ${state.weights.replaceAll(",", ":")}`,
  ...Object.entries(MARKS).map(([kind, words]) => state[kind].length && `${words.toLowerCase()} ${counted(state[kind].length, "case")}`),
  ...activeConcepts().map(({ name, strength }) => `${name} (${signed(Math.round(100 * strength))})`),
].filter(Boolean);

export function toggleMark(kind, id) {
  const others = (list) => list.filter((one) => one !== id);
  go({ more: others(state.more), less: others(state.less), [kind]: state[kind].includes(id) ? others(state[kind]) : [...state[kind], id] });
}

/**
 * Search only once the slider has come to rest, so that holding an arrow key makes a single search. `show` writes a
 * value beside the slider, and returns it in words.
 */
function watchSlider(input, show, changes) {
  const settle = afterPause((own, query) => state.view === "search" && query === (state.case ?? state.upload) && go(changes(own)), 250);
  input.oninput = () => { input.ariaValueText = show(input.value); };
  input.onchange = () => settle(input.value, state.case ?? state.upload);
  input.oninput();
}

function slider(name, properties, inWords, changes, extra = null) {
  const id = `slider ${name}`.replaceAll(/\s/g, "-"), input = element("input", { type: "range", max: 100, step: 5, id, key: id, ...properties }), output = element("output");
  input.value = properties.value;
  watchSlider(input, (value) => (output.textContent = inWords(value)), changes);
  return element("div", { className: "slider" }, element("div", { className: "top" }, element("label", { htmlFor: id }, name, output), extra), input);
}

const drawAppearance = whenChanged((chosen) => {
  const row = byId("appearance-row"), usual = Math.round(100 * info.subspaces.at(-1).weight);
  row.hidden = !hasAppearance();
  const other = trained().length > 1 ? "diagnosis" : info.subspaces[0].name, outputs = row.querySelectorAll("output");
  row.querySelector(".meaning").textContent = capitalised(other);
  row.querySelectorAll("small").forEach((small, side) => { small.textContent = SUBSPACE_MEANINGS[side ? "appearance" : other]; });
  const show = (value) => {
    [outputs[0].textContent, outputs[1].textContent] = [`${100 - value}%`, `${value}%`];
    return `${value}% appearance`;
  };
  byId("appearance").value = chosen ? 100 * chosen : usual;
  watchSlider(byId("appearance"), show, (value) => ({ appearance: Number(value) === usual ? null : value / 100 }));
});

const drawWeights = whenChanged((chosen) => {
  const strongest = Math.max(...trained().map(({ weight }) => weight));
  const changes = () => ({ weights: [...byId("weights").querySelectorAll("input")].map(({ value }) => value).join() });
  const sliders = trained().map(({ name, weight }, index) => slider(capitalised(name), { min: 0, value: chosen?.[index] ?? 50 * weight / strongest }, String, changes));
  redraw(byId("weights"), sliders.length > 1 ? sliders : []);
});

function removeConcept(name) {
  go(keptConcepts(concepts().filter((one) => one.name !== name)));
  drawConcepts(concepts()); // A concept that was off is not in the address, which then stays the same.
}

const drawConcepts = whenChanged((all) => redraw(byId("concepts"), all.map(({ name, examples, strength }) => {
  const changes = (value) => keptConcepts(concepts().map((one) => (one.name === name ? { ...one, strength: value / 100 } : one)));
  const remove = button("×", { key: `remove ${name}`, ariaLabel: `Remove the slider ${name}`, onclick: () => removeConcept(name) });
  const made = slider(`“${name}”`, { min: -100, value: 100 * strength }, signed, changes, remove);
  made.append(element("div", { className: "examples" }, ...examples.slice(0, EXAMPLES_SHOWN).map((id) => element("img", { src: previewOf(id), alt: "" }))));
  return made;
}), byId("refine").firstElementChild));

const drawMarks = whenChanged(() => redraw(byId("marks"), Object.entries(MARKS).filter(([kind]) => state[kind].length).flatMap(([kind, words]) => [
  element("small", {}, `${words} these (click one to take it back):`),
  element("div", { className: "examples" }, ...state[kind].map((id, index) => button(
    element("img", { src: previewOf(id), alt: `Unmark “${words.toLowerCase()}” ${index + 1}` }),
    { key: `unmark ${id}`, onclick: () => toggleMark(kind, id) },
  ))),
]), byId("refine").firstElementChild));

const drawFindings = whenChanged((findings) => {
  byId("finding").replaceChildren(element("option", { value: "" }, "the whole image"), ...findings.map((value) => element("option", { value }, className(value))));
  byId("finding-row").hidden = !findings.length;
});

const drawFields = whenChanged((count, group) => { [byId("count").value, byId("exclude-group").value] = [count ?? 10, group ?? ""]; });

export function showRefine() {
  drawAppearance(state.appearance);
  drawWeights(numbersIn(state.weights));
  drawConcepts(concepts());
  drawMarks(state.more, state.less);
  drawFindings(hasFindings() ? info.classes : []);
  byId("concept-help").hidden = concepts().length > 0;
  byId("finding").value = state.finding ?? "";
  drawFields(state.k, state.exclude_group);
  byId("one-per-group").checked = Boolean(state.one_per_group);
  byId("own-group").checked = Boolean(state.own_group);
  byId("own-group-row").hidden = !(hasGroups() && state.case);
  byId("one-per-group").parentNode.hidden = !hasGroups();
  for (const noun of document.querySelectorAll(".group-noun")) noun.textContent = info.group_noun;
  byId("exclude-row").hidden = !hasGroups() || Boolean(state.case);
}

byId("refine").open = !isNarrow();
byId("finding").onchange = ({ target }) => go({ finding: target.value || null, by_masks: null });
byId("one-per-group").onchange = ({ target }) => go({ one_per_group: target.checked || null });
byId("own-group").onchange = ({ target }) => go({ own_group: target.checked || null });
byId("exclude-group").onchange = ({ target }) => go({ exclude_group: target.value.trim() || null });
byId("count").onchange = reported(({ target }) => {
  if (!target.value || !target.checkValidity()) throw new Error(`Ask for a whole number of cases from 1 to ${MOST_CASES}.`);
  showError(null);
  go({ k: target.valueAsNumber });
});
