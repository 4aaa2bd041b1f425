// Starts the page, and shows the view that its address names.

import { link, state, toView, watchAddress } from "./address.js";
import { showComparison } from "./compare.js";
import { byId, whenChanged } from "./dom.js";
import { showFilters } from "./filters.js";
import { showGrid } from "./grid.js";
import { info, refreshInfo, watchInfo } from "./info.js";
import { showMap } from "./map.js";
import { reported } from "./notices.js";
import { watchProgress } from "./progress.js";
import { showReview } from "./review.js";
import { showSearch } from "./search.js";
import { showTray } from "./selection.js";
import { showSorting } from "./sorting.js";
import { watchUploads } from "./uploads.js";

const VIEWS = new Map([["gallery", ["Gallery", showGrid]], ["map", ["Map", showMap]], ["label", ["Label", showReview]], ["search", ["Search", showSearch]]]);
const tabs = new Map();
const isOffered = (view) => VIEWS.has(view) && (view !== "label" || info.can_edit);

const switchTo = whenChanged((view) => {
  showComparison(null);
  for (const name of VIEWS.keys()) byId(`${name}-view`).hidden = name !== view;
  for (const [name, tab] of tabs) tab.ariaCurrent = name === view ? "page" : null;
  // The title enters the browser's history, so it names no case.
  document.title = `${VIEWS.get(view)[0]} · lookalike`;
});

function show() {
  const view = isOffered(state.view) ? state.view : "gallery", section = byId(`${view}-view`);
  switchTo(view);
  showFilters(section.querySelector(".filter-slot"));
  showSorting();
  showTray();
  return { heading: section.querySelector("h2"), drawn: VIEWS.get(view)[1]() };
}

await reported(async () => {
  const filled = reported(watchProgress)();
  await refreshInfo();
  for (const view of ["gallery", "map", "label"].filter(isOffered)) tabs.set(view, link(() => toView(view), { key: `tab ${view}` }, VIEWS.get(view)[0]));
  document.querySelector("nav").append(...tabs.values());
  watchAddress(show);
  watchInfo(show);
  watchUploads();
  // Another tab may have labelled, or `index` added cases.
  document.onvisibilitychange = () => document.hidden || reported(refreshInfo)();
  if (await filled) await refreshInfo();
})();
