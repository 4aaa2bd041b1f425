// The view of a search: its request, and its results.

import { NO_STEERING, go, link, state, toQuery } from "./address.js";
import { LEVEL, showAnswer } from "./answer.js";
import { getJson, latest, request } from "./api.js";
import { card, columnsOf, nameOf } from "./cards.js";
import { concepts } from "./concepts.js";
import { button, byId, element, fixed, redraw, whenChanged } from "./dom.js";
import { filtersInWords } from "./filters.js";
import { hasGroups, info, inPageWords, revision } from "./info.js";
import { showError } from "./notices.js";
import { asking, currentQuery, showQuery } from "./query.js";
import { SCALE, UNFAMILIAR, isUnfamiliar } from "./record.js";
import { focus, focusInWords, showRefine, toggleMark } from "./refine.js";

const PER_CLASS = 3;
let shown = null, scale = null, changed = () => {};

/**
 * The search that is on the screen, or null. It is a record of what was asked and of what was `found`, and never
 * changes. Whatever explains or saves results reads this record, since the address may already ask for another search.
 */
export const shownSearch = () => shown;
export const watchSearch = (show) => { changed = show; };

const options = () => ({ k: state.k, where: state.where, one_per_group: state.one_per_group, include_own_group: state.own_group, exclude_group: state.exclude_group });

function result(one, index) {
  const name = nameOf(one), mark = (kind, text) => button(`${text} like this`, {
    key: `${kind} ${one.id}`, ariaLabel: `${text} like this: ${name}`, ariaPressed: String(state[kind].includes(one.id)), onclick: () => toggleMark(kind, one.id),
  });
  const why = button("Why?", { key: `why ${one.id}`, title: "See why it matches the query", ariaLabel: `Why? Compare with ${name}`, onclick: () => go({ open: one.id }) });
  const search = link(() => toQuery({ case: one.id }), { key: `search ${one.id}`, ariaLabel: `Use as query: ${name}` }, "Use as query");
  const best = one.best_image === null ? (one.seconds !== null && !one.name ? ` · at\u00a0${one.seconds}\u00a0s` : "") : ` · ${one.best_image_title.replaceAll(" ", "\u00a0")}`;
  return card(one, {
    open: "compare",
    rank: index + 1,
    mask: shown.mask,
    isLabelled: "label" in info.filters,
    lines: [`similarity ${fixed(one.similarity)}${best}`, columnsOf(one).join(" · ")],
    below: element("div", { className: "actions" }, why, search, mark("more", "More"), mark("less", "Less")),
  });
}

/** Show the gallery's typical similarities. They apply only to a search that has not been steered. */
function showScale() {
  const apart = shown && hasGroups() ? ` Both figures leave out the case’s own ${info.group_noun}${shown.found.has_own_group ? ", which this search includes" : ""}.` : "";
  const usual = scale?.nearest != null && !shown?.steering.length ? ` In this gallery, a case usually scores ${fixed(scale.nearest)} with its closest match, and ${fixed(scale.random)} with a random case.${apart}` : "";
  byId("scale").textContent = shown?.found.neighbours.length ? SCALE + usual : "";
}

const loadScale = latest(async (signal) => {
  scale = await (await request("scale", {}, { signal })).json();
  showScale();
}, { isUrgent: false });
const updateScale = whenChanged(() => loadScale());

function summaryOf({ query, steering, options: { one_per_group, exclude_group }, hasConcept }, found) {
  const count = found.neighbours.length, group = info.group_noun;
  const whose = !query.id || !hasGroups() ? "" : found.has_own_group ? `, including the query’s own ${group}` : `, leaving out the query’s own ${group}`;
  return [
    `The ${count === 1 ? "most similar case" : `${count} most similar cases`}${whose}.`,
    found.neighbours.every(({ similarity }) => similarity <= 0) && "Even these match poorly, since no similarity is above 0.",
    one_per_group && `At most one for each ${group}.`,
    exclude_group && (found.unknown_group ? `The gallery has no ${group} “${exclude_group}”, so nothing is left out.` : `The ${group} “${exclude_group}” is left out.`),
    steering.length && `Adjusted by: ${steering.join(", ")}.`,
    hasConcept && "A slider’s own examples are left out.",
  ].filter(Boolean).join(" ");
}

function show(search, status = "") {
  shown = search;
  const found = search?.found, count = found?.neighbours.length;
  const advice = search?.focus.less_like.length && !search.focus.more_like.length ? ["“More like this” on a good result helps most."] : [];
  byId("results-status").textContent = !found ? status : count ? [search.summary, ...advice, ...found.notes].join(" ") : search.filters.length ? "No case passes the filters." : "The gallery has no other case.";
  Object.assign(byId("unfamiliar"), { hidden: !isUnfamiliar(found), textContent: UNFAMILIAR });
  showAnswer(search);
  redraw(byId("neighbours"), found?.neighbours.map(result) ?? [], byId("results-title"));
  showScale();
  byId("keep").hidden = !count;
  byId("found").ariaBusy = "false";
  changed();
}

const search = latest(async (signal) => {
  const asked = {
    query: currentQuery(),
    focus: focus(),
    options: options(),
    mask: (info.has_masks && Boolean(state.masks)) || null,
    filters: filtersInWords().map(([words]) => words),
    steering: focusInWords(),
    hasConcept: concepts().some(({ strength }) => strength > 0),
  };
  showError(null);
  byId("found").ariaBusy = String(Boolean(shown));
  try {
    const found = await getJson(...asking(asked.query, "search", { signal })({ ...asked.focus, ...asked.options, per_class: PER_CLASS, level: LEVEL }));
    for (const part of [found, found.answer].filter(Boolean)) part.notes = part.notes.map(inPageWords);
    show(Object.freeze({ ...asked, found, summary: summaryOf(asked, found) }));
    updateScale(info.cases);
  } catch (error) {
    if (signal.aborted) return;
    show(null, `No results. ${error.message}`);
    searchIfChanged.forget();
    throw error;
  }
});

const clearIfChanged = whenChanged(() => {
  search.abort();
  searchIfChanged.forget();
  show(null, currentQuery() ? "Searching…" : "");
});
const searchIfChanged = whenChanged(() => search());

export function showSearch() {
  showQuery();
  showRefine();
  clearIfChanged(state.case, state.upload);
  byId("results").hidden = byId("refine").hidden = !currentQuery();
  byId("reset").hidden = !focusInWords().length && !state.where.length;
  return currentQuery() && searchIfChanged(focus(), options(), state.masks, revision);
}

byId("reset").onclick = () => {
  go(NO_STEERING);
  byId("results-title").focus({ preventScroll: true });
};
