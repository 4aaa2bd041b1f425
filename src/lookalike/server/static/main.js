// Starts the page, and shows the view that its address names.

import { CLOSED, link, state, toView, watchAddress } from "./address.js";
import { showComparison } from "./compare.js";
import { byId, whenChanged } from "./dom.js";
import { showFilters } from "./filters.js";
import { showGrid } from "./grid.js";
import { info, refreshInfo, watchInfo } from "./info.js";
import "./keep.js";
import { showMap } from "./map.js";
import { showMasks } from "./masks.js";
import { reported } from "./notices.js";
import { showOutlining } from "./outlining.js";
import { watchProgress } from "./progress.js";
import { showReading } from "./reading.js";
import { showReview } from "./review.js";
import { showSearch, shownSearch, watchSearch } from "./search.js";
import { showTray } from "./selection.js";
import { showSorting } from "./sorting.js";
import { watchUploads } from "./uploads.js";

const VIEWS = new Map([["gallery", ["Gallery", showGrid]], ["map", ["Map", showMap]], ["label", ["Label", showReview]], ["masks", ["Masks", showMasks]], ["search", ["Search", showSearch]]]);
const tabs = new Map();
/** The state of the latest search, to which the tab "Search" returns. */
let lastSearch = null;

const switchTo = whenChanged((view) => {
  for (const name of VIEWS.keys()) byId(`${name}-view`).hidden = name !== view;
  for (const [name, tab] of tabs) tab.ariaCurrent = name === view ? "page" : null;
  // The title enters the browser's history, so it names no case.
  document.title = `${VIEWS.get(view)[0]} · lookalike`;
});

function showViewers() {
  showComparison(shownSearch());
  showReading(shownSearch());
  showOutlining();
}

function show() {
  const view = VIEWS.has(state.view) && (state.view !== "masks" || info.can_edit) ? state.view : "gallery", section = byId(`${view}-view`);
  if (view === "search") lastSearch = state;
  tabs.get("search").hidden = !lastSearch;
  tabs.get("masks").hidden = !info.can_edit;
  switchTo(view);
  showFilters(section.querySelector(".filter-slot"));
  showSorting();
  showTray();
  const drawn = VIEWS.get(view)[1]();
  showViewers();
  return { heading: [...section.querySelectorAll("h2")].find((one) => one.checkVisibility()), drawn };
}

function changesFor(view) {
  if (view !== "search") return toView(view);
  return { ...Object.fromEntries(Object.keys(state).map((key) => [key, null])), ...lastSearch, ...CLOSED };
}

await reported(async () => {
  const filled = reported(watchProgress)();
  await refreshInfo();
  for (const [view, [title]] of VIEWS) tabs.set(view, link(() => changesFor(view), { key: `tab ${view}` }, title));
  document.querySelector("nav").append(...tabs.values());
  watchSearch(showViewers);
  watchAddress(show);
  watchInfo(show);
  watchUploads();
  // Another tab may have labelled, or `index` added cases.
  document.onvisibilitychange = () => document.hidden || reported(refreshInfo)();
  if (await filled) await refreshInfo();
})();
