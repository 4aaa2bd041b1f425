// The view of a search: its request, and its results.

import { go, link, state, toQuery } from "./address.js";
import { LEVEL, showAnswer } from "./answer.js";
import { getJson, latest, request } from "./api.js";
import { card, columnsOf, nameOf } from "./cards.js";
import { showComparison } from "./compare.js";
import { concepts } from "./concepts.js";
import { button, byId, counted, element, fixed, redraw, whenChanged } from "./dom.js";
import { info, revision } from "./info.js";
import { offerToKeep } from "./keep.js";
import { showError } from "./notices.js";
import { asking, currentQuery, showQuery } from "./query.js";
import { focus, focusInWords, showRefine, toggleMark } from "./refine.js";

const PER_CLASS = 3;
let found = null, scale = null;

const parameters = () => ({ ...focus(), k: state.k, where: state.where, one_per_group: state.one_per_group, include_own_group: state.own_group, exclude_group: state.exclude_group });

function result(one, index) {
  const mark = (kind, text) => button(text, {
    key: `${kind} ${one.id}`, title: `${text} like this`, ariaLabel: `${text} like ${nameOf(one)}`, ariaPressed: String(state[kind].includes(one.id)), onclick: () => toggleMark(kind, one.id),
  });
  const search = link(() => toQuery({ case: one.id }), { key: `search ${one.id}`, title: "Search by this case", ariaLabel: `Search by ${nameOf(one)}` }, "Search");
  const best = one.best_image === null ? (one.seconds !== null && !one.name ? ` · at\u00a0${one.seconds}\u00a0s` : "") : ` · ${one.best_image_title.replaceAll(" ", "\u00a0")}`;
  return card(one, {
    open: () => go({ open: one.id }),
    rank: index + 1,
    isLabelled: "label" in info.filters,
    lines: [`similarity ${fixed(one.similarity)}${best}`, columnsOf(one).join(" · ")],
    below: element("div", { className: "actions" }, mark("more", "More"), mark("less", "Less"), search),
  });
}

/** Show the gallery's typical similarities. They apply only to a search that has not been refined. */
function showScale() {
  const usual = scale?.nearest != null && !focusInWords().length ? ` In this gallery a case and its nearest usually have ${fixed(scale.nearest)}, and two cases at random ${fixed(scale.random)}.` : "";
  byId("scale").textContent = found?.neighbours.length ? `Similarity runs from −1 to 1, and is no probability.${usual}` : "";
}

const loadScale = latest(async (signal) => {
  scale = await (await request("scale", {}, { signal })).json();
  showScale();
});
const updateScale = whenChanged(() => loadScale());

function show(answer, status = "") {
  found = answer;
  const steered = focusInWords(), count = found?.neighbours.length;
  const words = [
    `The nearest ${counted(count ?? 0, "case")}${!state.case ? "" : found?.has_own_group ? ", including its own group" : " outside its group"}.`,
    steered.length && `Steered by ${steered.join(", ")}.`,
    concepts().some(({ strength }) => strength > 0) && "A concept’s own examples are left out.",
    state.less.length && !state.more.length && "Mark good ones too: that helps most.",
    found?.unknown_group && `The gallery has no group “${state.exclude_group}”, so nothing is left out.`,
    ...(found?.notes ?? []),
  ];
  byId("results-status").textContent = !found ? status : count ? words.filter(Boolean).join(" ") : state.where.length ? "No case passes the filters." : "The gallery has no other case.";
  showAnswer(found, !steered.length && !state.where.length);
  redraw(byId("neighbours"), found?.neighbours.map(result) ?? [], byId("results-title"));
  showScale();
  offerToKeep(count ? found : null, parameters());
  byId("found").ariaBusy = "false";
  showComparison(found);
}

const search = latest(async (signal, query) => {
  showError(null);
  byId("found").ariaBusy = String(Boolean(found));
  try {
    show(await getJson(...asking(query, "search", { signal })({ ...parameters(), per_class: PER_CLASS, level: LEVEL })));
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
const searchIfChanged = whenChanged(() => search(currentQuery()));

export function showSearch() {
  showQuery();
  showRefine();
  clearIfChanged(state.case, state.upload);
  byId("results").hidden = byId("refine").hidden = !currentQuery();
  return (currentQuery() && searchIfChanged(parameters(), state.masks, revision)) || showComparison(found);
}
