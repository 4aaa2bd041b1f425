// The query and one case side by side, and why they match.

import { go, state, toQuery } from "./address.js";
import { getJson, latest } from "./api.js";
import { nameOf } from "./cards.js";
import { byId, debounced, fixed, whenChanged } from "./dom.js";
import { classDots, className, info } from "./info.js";
import { Layer } from "./layer.js";
import { Pane } from "./pane.js";
import { asking, caseRoute, currentQuery } from "./query.js";
import { focus } from "./refine.js";
import { saveSheet } from "./sheet.js";

const CLOSED = { open: null, image: null, query_image: null };
const dialog = byId("compare");
const stepped = debounced(() => dialog.open && go({ query_image: numberIn(a), image: numberIn(b) }, { replace: true }), 200);
const [a, b] = [["a", "Query"], ["b", "Case"]].map(([side, role]) => new Pane(side, role, { stepped, pointed }));
let results = [], layer = null, opened = null;

const numberIn = (pane) => (pane.display?.images > 1 ? pane.number : null);
const openCase = (one) => one && go({ ...CLOSED, open: one.id }, { replace: true });
const titleOf = (facts) => ("label" in info.filters ? [...classDots(facts.label), className(facts.label)] : []);

function pointed() {
  const words = layer?.inWords() ?? "";
  if (byId("pointed").textContent !== words) byId("pointed").textContent = words;
  for (const pane of [a, b]) pane.camera.redraw();
}

function noteOn(side, why) {
  const steered = side === "a" ? Object.entries(why.refinements) : [], parts = why[`parts_${side}`];
  const rest = why[`whole_${side}`] - steered.reduce((sum, [, share]) => sum + share, 0);
  const outside = [
    Math.abs(rest) >= 5e-4 && `${fixed(rest)} from ${parts ? "the rest of the case" : "the image as a whole"}`,
    ...steered.map(([name, share]) => `${fixed(share)} from ${name === "marks" ? "your marks" : `“${name}”`}`),
  ].filter(Boolean);
  return outside.length ? `The map holds ${fixed(why.similarity - why[`whole_${side}`])}. Outside it: ${outside.join(", ")}.` : "";
}

function showLayer(why) {
  layer = why && new Layer(why);
  const shares = why?.subspaces.length > 1 ? `: ${why.subspaces.map((share, index) => `${fixed(share)} from ${why.subspace_names[index]}`).join(", ")}` : "";
  const approximate = why?.from_preview ? " An original file is not available, so that case's map is made from its preview, and is approximate." : "";
  byId("sum").textContent = why ? `Similarity ${fixed(why.similarity)}${shares}.${approximate}` : "";
  for (const pane of [a, b]) {
    pane.setLayer(layer);
    pane.figure.querySelector(".note").textContent = why ? noteOn(pane.side, why) : "";
  }
  pointed();
}

const load = latest(async (signal, id, listed) => {
  const query = currentQuery(), pair = JSON.stringify([state.case, state.upload, id, focus()]), isNew = pair !== opened;
  const factsOf = (own) => getJson(caseRoute(own), {}, { signal });
  if (isNew) {
    opened = null;
    showLayer(null);
    for (const pane of [a, b]) pane.caption([], "");
    const [ours, theirs] = await Promise.all([query.id && factsOf(query.id), listed ?? factsOf(id), a.open(query, signal), b.open({ id }, signal)]);
    a.caption(ours ? titleOf(ours) : [], ours ? nameOf(ours) : query.name);
    b.caption(titleOf(theirs), nameOf(theirs));
    for (const pane of [a, b]) if (pane.display.images === 1) pane.showImage(0, 0);
  }
  const asked = { ...focus(), query_number: state.query_image, number: state.image ?? listed?.best_image };
  const why = await getJson(...asking(query, `explain/${encodeURIComponent(id)}`, { signal })(asked));
  if (isNew) {
    // A section across a volume stands for many slices, so its large share says little about where the match lies.
    const largest = (shares, { titles }) => shares.reduce((best, share, number) => (share > shares[best] && !/ section \d+$/.test(titles?.[number]) ? number : best), 0);
    if (why.parts_a) a.showImage(why.query_image, largest(why.parts_a, a.display));
    if (why.parts_b) b.showImage(why.image, listed?.best_image ?? largest(why.parts_b, b.display));
  }
  opened = pair;
  showLayer(why);
});
const loadIfChanged = whenChanged((id, listed) => load(id, listed));

/** Show or close the comparison dialog. `found` holds the search results, or null while there are none. */
export function showComparison(found) {
  const isOpen = Boolean(found && state.view === "search" && state.open);
  // Move the notices into the open dialog, since a modal dialog hides everything else from sight and from screen
  // readers.
  if (isOpen !== dialog.open) (isOpen ? dialog : document.querySelector("main")).prepend(byId("notices"));
  if (!isOpen) {
    opened = null;
    load.abort();
    loadIfChanged.forget();
    if (!dialog.open) return;
    dialog.close();
    if (!byId("search-view").contains(document.activeElement)) byId("results-title").focus({ preventScroll: true });
    return;
  }
  if (!dialog.open) dialog.showModal();
  const { neighbours, by_class } = found;
  results = [neighbours, ...Object.values(by_class)].find((list) => list.some(({ id }) => id === state.open)) ?? [];
  const place = results.findIndex(({ id }) => id === state.open);
  b.figure.querySelector(".role").textContent = results === neighbours ? `Case ${place + 1} of ${results.length}` : "Case";
  byId("previous").hidden = byId("following").hidden = results.length < 2;
  byId("previous").onclick = () => openCase(results.at(place - 1));
  byId("following").onclick = () => openCase(results[(place + 1) % results.length]);
  a.others = b.others = neighbours.flatMap((one, index) => (one.tile ? [{ ...one.tile, rank: index + 1, open: () => openCase(one) }] : []));
  return loadIfChanged(state.open, results[place], state.image, state.query_image, focus());
}

byId("close").onclick = () => go(CLOSED);
dialog.onclose = () => !dialog.open && state.open && opened && go(CLOSED);
dialog.oncancel = (event) => {
  event.preventDefault();
  go(CLOSED);
};
byId("opacity").oninput = byId("shown").onchange = pointed;
byId("search-by-case").onclick = () => go(toQuery({ case: state.open }));
byId("save-pair").onclick = () => {
  const cells = [a, b].map(({ canvas, figure }) => ({
    image: canvas,
    caption: [figure.querySelector("figcaption").textContent, figure.querySelector(".steps:not([hidden]) output")?.textContent, figure.querySelector(".note").textContent],
  }));
  saveSheet(cells, { columns: 2, side: 640, notes: [byId("sum").textContent, byId("pointed").textContent.split(" Point at")[0], dialog.lastElementChild.textContent], name: "lookalike-match.png" });
};
