// The query and one similar case in two viewers, and why they match.

import { afterPause, once, untilSettled } from "./actions.js";
import { CLOSED, go, state, toQuery } from "./address.js";
import { getJson, latest } from "./api.js";
import { closesByAddress, setOpen } from "./dialogs.js";
import { byId, fixed, whenChanged } from "./dom.js";
import { styleChoice } from "./heat.js";
import { SUBSPACE_MEANINGS } from "./info.js";
import { Match } from "./match.js";
import { asking } from "./query.js";
import { circumstances } from "./record.js";
import { saveSheet } from "./sheet.js";
import { positionOf } from "./steps.js";
import { Viewer } from "./viewer.js";

const NEGLIGIBLE = 0.005;
const dialog = byId("compare");
const viewers = { a: new Viewer(byId("pair"), "side-a", "Query"), b: new Viewer(byId("pair"), "side-b", "Similar case") }, { a, b } = viewers;
const style = styleChoice(byId("match-style"), pointed);
let search = null, match = null, opened = null;

const openCase = (one) => one && go({ ...CLOSED, open: one.id }, { replace: true });

function pointed() {
  const words = match?.inWords() ?? "";
  if (byId("pointed").textContent !== words) byId("pointed").textContent = words;
  for (const viewer of [a, b]) viewer.redraw();
}

/** Write the similarity as a sum of one side's map and what lies outside it, unless the latter is negligible. */
function noteOn(side, why) {
  const steered = side === "a" ? Object.entries(why.refinements) : [], parts = why[`parts_${side}`];
  const own = parts?.[side === "a" ? why.query_image : why.image], inMap = why.similarity - why[`whole_${side}`];
  const rest = why.similarity - (own ?? inMap) - steered.reduce((sum, [, share]) => sum + share, 0);
  if (Math.abs(rest) < NEGLIGIBLE && !steered.length) return "";
  const others = [
    Math.abs(rest) >= 5e-4 && [rest, parts ? "the rest of the case" : "the image as a whole"],
    ...steered.map(([name, share]) => [share, name === "marks" ? "your marks" : `“${name}”`]),
  ].filter(Boolean);
  const source = parts ? `this ${positionOf(viewers[side].display, side === "a" ? why.query_image : why.image).stack?.noun ?? "image"}` : "the map’s regions";
  // The first term takes up the rounding of the others, so that the sum holds as it is written.
  const first = others.reduce((left, [share]) => left - Number(share.toFixed(3)), why.similarity);
  const terms = others.map(([share, name]) => ` ${share < 0 ? "−" : "+"} ${fixed(Math.abs(share))} from ${name}`);
  return `Similarity ${fixed(why.similarity)} = ${fixed(first)} from ${source}${terms.join("")}.`;
}

/** `best` has the number of the image that matters most on each side, if the pair is new. */
function showMatch(why, best = {}) {
  match = why && new Match(why, style);
  const explained = (name) => (SUBSPACE_MEANINGS[name] ? `${name} (${SUBSPACE_MEANINGS[name]})` : name);
  const shares = why?.subspaces.length > 1 ? `, of which ${why.subspaces.map((share, index) => `${fixed(share)} from ${explained(why.subspace_names[index])}`).join(", ")}` : "";
  const approximate = why?.from_preview ? " An original file is not available, so that case's map is made from its preview, and is approximate." : "";
  byId("compare-title").textContent = why?.similarity <= 0 ? "Why they match poorly" : "Why they match";
  byId("sum").textContent = why ? `Similarity ${fixed(why.similarity)}${shares}.${approximate}` : "";
  for (const [side, viewer] of Object.entries(viewers)) viewer.explain(match?.side(side, pointed), why ? noteOn(side, why) : "", best[side]);
  pointed();
}

/** The image with the largest share. A section stands for many slices, so its share says little about where to look. */
const largest = (shares, { display }) => shares?.reduce((best, share, number) => (share > shares[best] && positionOf(display, number).stack?.noun !== "section" ? number : best), 0);

const load = latest(async (signal, { query, focus }, id, listed, numbers) => {
  const pair = JSON.stringify([query.key, id, focus]), isNew = pair !== opened;
  if (isNew) {
    opened = null;
    showMatch(null);
    await Promise.all([a.open(query, signal), b.open({ id }, signal)]);
    for (const viewer of [a, b]) if (viewer.display.images === 1 || viewer.display.own_image !== null) viewer.show();
  }
  const asked = { ...focus, query_number: numbers.a, number: numbers.b ?? listed?.best_image };
  const why = await getJson(...asking(query, `explain/${encodeURIComponent(id)}`, { signal })(asked));
  if (isNew) [a, b].forEach((viewer, side) => viewer.show([why.query_image, why.image][side]));
  opened = pair;
  showMatch(why, isNew ? { a: largest(why.parts_a, a), b: listed?.best_image ?? largest(why.parts_b, b) } : {});
});
const loadIfChanged = whenChanged((id, listed, numbers) => load(search, id, listed, numbers));

/** Show or close the comparison. `shown` is the search that is on the screen, or null while there is none. */
export function showComparison(shown) {
  search = shown;
  setOpen(dialog, Boolean(search && state.view === "search" && state.open));
  if (!dialog.open) {
    opened = null;
    load.abort();
    loadIfChanged.forget();
    for (const viewer of [a, b]) viewer.steps.stop();
    return;
  }
  const { neighbours, by_class } = search.found;
  const results = [neighbours, ...Object.values(by_class)].find((list) => list.some(({ id }) => id === state.open)) ?? [];
  const place = results.findIndex(({ id }) => id === state.open);
  b.figure.querySelector(".role").textContent = results === neighbours ? `Result ${place + 1} of ${results.length}` : "Similar case";
  byId("previous").hidden = byId("following").hidden = results.length < 2;
  byId("previous").onclick = () => openCase(results.at(place - 1));
  byId("following").onclick = () => openCase(results[(place + 1) % results.length]);
  a.others = b.others = neighbours.flatMap((one, index) => (one.tile ? [{ ...one.tile, rank: index + 1, open: () => openCase(one) }] : []));
  const loading = loadIfChanged(state.open, results[place], { a: state.query_image, b: state.image }, search.focus);
  if (opened) for (const viewer of [a, b]) viewer.show();
  return loading;
}

const stepped = afterPause(() => {
  if (!dialog.open || !match) return;
  const { query_image, image } = match.why;
  go({ query_image: query_image === null ? null : a.number ?? query_image, image: image === null ? null : b.number ?? image }, { replace: true });
}, 200);
for (const viewer of [a, b]) viewer.addEventListener("stepped", stepped);

closesByAddress(dialog);
byId("shown").onchange = pointed;
byId("search-by-case").onclick = () => go(toQuery({ case: state.open }));
byId("save-pair").onclick = once(async () => {
  for (const viewer of [a, b]) viewer.steps.stop();
  await untilSettled();
  if (!dialog.open) return;
  if (!match) throw new Error("The comparison could not be loaded, so nothing was saved. Open it again.");
  const legend = style() !== "none" && `The maps show ${byId("shown").selectedOptions[0].text}. ${match.legend().split(" Point at")[0]} ${byId("map-caveat").textContent}`;
  saveSheet([a.asCell(), b.asCell()], { columns: 2, side: 640, notes: [byId("sum").textContent, legend, ...circumstances(search)], name: "lookalike-match.png" });
});
