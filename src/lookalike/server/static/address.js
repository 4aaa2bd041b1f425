// What the page shows, kept after the # of its address, which a browser sends to no server.
// A search by an uploaded image is kept only in the browser's history state, since even its results reveal something
// about the image.

import { element, keyed } from "./dom.js";
import { showError } from "./notices.js";

const LISTS = ["where", "more", "less", "concept"];
/** The changes that close the viewers. `look` is a case by itself, `open` beside the query, and `outline` in the mask editor. */
export const CLOSED = { look: null, why: null, open: null, outline: null, image: null, query_image: null };
export const NO_STEERING = { box: null, by_masks: null, more: [], less: [], concept: [], appearance: null, weights: null, finding: null, where: [] };
const NO_QUERY = { ...CLOSED, case: null, upload: null, box: null, more: [], less: [], exclude_group: null };
const NO_BROWSING = { shelf: null, lasso: null, at: null };
let changed = () => {};

/** The page's state as read from the address. Each value is a string or a list of strings. */
export let state = read();

function read() {
  const found = new URLSearchParams(history.state?.hidden ?? location.hash.slice(1));
  return { view: "gallery", ...Object.fromEntries(found), ...Object.fromEntries(LISTS.map((key) => [key, found.getAll(key)])) };
}

function written(changes) {
  const pairs = Object.entries({ ...state, ...changes }).flatMap(([key, value]) => [value ?? []].flat().map((item) => [key, item]));
  return String(new URLSearchParams(pairs)).replaceAll("%2C", ",");
}

export const toView = (view) => ({ ...NO_QUERY, ...NO_BROWSING, view });
export const numbersIn = (text) => (text ? text.split(",").map(Number) : null);

/**
 * The state changes that start a new search. Filters and sliders carry over only from a search to one of its results.
 * An upload is likely to be another patient's, so it always starts a plain search.
 */
export const toQuery = (query) => ({ ...toView("search"), ...((state.view !== "search" || query.upload) && NO_STEERING), name: null, edited: null, ...query });

export function go(changes, { replace = false } = {}) {
  const text = written(changes), isUpload = Boolean({ ...state, ...changes }.upload);
  if (text === written({})) return;
  const kept = { ...history.state, scroll: scrollY, focus: document.activeElement.dataset.key };
  if (!replace) {
    history.replaceState(kept, "");
    showError(null);
  }
  history[replace ? "replaceState" : "pushState"]({ hidden: isUpload ? text : null }, "", `#${isUpload ? "view=search" : text}`);
  moved();
}

/** Make a link to another state. `changes` is a function, since the state may have changed by the time of the click. */
export function link(changes, properties, ...children) {
  const made = element("a", properties, ...children), aim = () => { made.href = `#${written(changes())}`; };
  made.onpointerdown = made.onfocus = aim;
  made.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes());
  };
  aim();
  return made;
}

/**
 * Call `show` whenever the address changes. It draws the state, and returns the view's heading and a promise for the
 * remaining work.
 */
export function watchAddress(show) {
  changed = show;
  history.scrollRestoration = "manual";
  onpopstate = () => {
    showError(null);
    moved();
  };
  show();
}

async function moved() {
  const page = () => JSON.stringify([state.view, state.case, state.upload, state.view === "gallery" && state.shelf]);
  const before = page(), { scroll = 0, focus } = history.state ?? {};
  state = read();
  const now = page(), { heading, drawn } = changed();
  if (now === before) return;
  scrollTo(0, scroll);
  heading.focus({ preventScroll: true });
  if (!scroll && !focus) return;
  await drawn;
  if (page() !== now) return;
  scrollTo(0, scroll);
  keyed(focus)?.focus({ preventScroll: true });
}
