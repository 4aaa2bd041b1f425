// The query, its controls and its neighbours. The server keeps no upload, so each request carries the image.

import { box, setBox, watchBox } from "./box.js";
import { hideExplanation, showExplanation } from "./explanation.js";
import { watchMap } from "./map.js";
import { byId, className, element, request, setLabels, showError } from "./page.js";
import { watchProgress } from "./progress.js";

let info = null, query = null, explained = null;
// An answer is dropped if a later request was made while it was under way.
const latest = { query: 0, search: 0, explanation: 0 };

const uploadLimit = () => `${info.most_upload_bytes / 1e6} MB`;

async function useImage(image, caseId = null) {
  const turn = ++latest.query;
  try {
    if (image.size > info.most_upload_bytes) {
      throw new Error(`The image is larger than this server's limit of ${uploadLimit()}. Choose a smaller one, or serve with a higher --max-upload-mb.`);
    }
    const view = await (await request("view", {}, image)).blob();
    if (turn !== latest.query) return;
    for (const url of [query?.url, query?.outlined]) if (url) URL.revokeObjectURL(url);
    [query, explained] = [{ image, caseId, url: URL.createObjectURL(view), outlined: null }, null];
    showQuery();
    byId("query").hidden = byId("box-help").hidden = false;
    setBox(null);
    await search();
  } catch (error) {
    showError(error.message);
  }
}

async function showQuery() {
  const own = query, picture = byId("query").querySelector("img");
  if (!own) return;
  try {
    if (byId("masks").checked && !own.outlined) {
      picture.src = own.url;
      own.outlined = URL.createObjectURL(await (await request("view", { mask: true }, own.image)).blob());
    }
    if (own === query) picture.src = byId("masks").checked ? own.outlined : own.url;
  } catch (error) {
    showError(error.message);
  }
}

function pictureOf(id, number) {
  if (number) return `api/cases/${id}/image?mask=${byId("masks").checked}&number=${number}`;
  return `api/cases/${id}/${byId("masks").checked ? "image?mask=true" : "preview"}`;
}

function switchMasks() {
  for (const button of byId("neighbours").querySelectorAll("button")) button.querySelector("img").src = pictureOf(button.value, button.dataset.number);
  showQuery();
}

function focus() {
  const sliders = [...byId("weights").querySelectorAll("input")];
  const moved = sliders.some((slider) => slider.value !== slider.defaultValue);
  return { weights: moved ? sliders.map((slider) => slider.value) : null, box, finding: byId("finding").value || null };
}

function conditions() {
  const chosen = [...byId("columns").querySelectorAll("select")].filter((select) => select.selectedIndex > 0);
  return [...chosen.map((select) => `${select.name}=${select.value}`), byId("condition").value.trim()].filter(Boolean);
}

async function search() {
  if (!query) return;
  const turn = ++latest.search;
  ++latest.explanation;
  const parameters = {
    ...focus(),
    k: byId("count").value,
    where: conditions(),
    one_per_group: byId("one-per-group").checked,
    exclude_group: byId("exclude-group").value.trim() || null,
    exclude_case: query.caseId,
  };
  try {
    const found = await (await request("search", parameters, query.image)).json();
    if (turn !== latest.search) return;
    showError(found.unknown_group ? `The gallery has no group “${parameters.exclude_group}”, so nothing is left out.` : null);
    showNeighbours(found);
  } catch (error) {
    if (turn !== latest.search) return;
    showError(error.message);
    showNeighbours({ neighbours: [], votes: [], unfamiliar: false });
    byId("vote").textContent = "";
  }
}

function showNeighbours({ neighbours, votes, unfamiliar }) {
  const shares = votes.map(({ label, share }) => `${className(label)} ${Math.round(100 * share)}%`).join(", ");
  byId("unfamiliar").hidden = !unfamiliar;
  byId("vote").textContent = !neighbours.length ? "No case passes the filters."
    : `${shares ? `${info.label_kind === "findings" ? "Among the neighbours" : "The neighbours' vote"}: ${shares}` : "The neighbours have no labels"}. Choose one to see why it matches.`;
  byId("neighbours").replaceChildren(...neighbours.map(card));
  const kept = neighbours.find(({ id }) => id === explained);
  if (kept) explain(kept);
  else hideExplanation();
}

function card(neighbour) {
  const columns = Object.entries(neighbour.columns).filter(([, value]) => value).map(([name, value]) => `${name}: ${value}`);
  const number = String(neighbour.best_image ?? "");
  const details = [neighbour.name, number && `best match: image ${neighbour.best_image + 1}`, neighbour.group, ...columns].filter(Boolean).map((text) => element("small", {}, text));
  const button = element(
    "button",
    { type: "button", value: neighbour.id, ariaPressed: "false", onclick: () => explain(neighbour, true) },
    element("img", { src: pictureOf(neighbour.id, number), alt: "" }),
    element("span", {}, element("b", {}, className(neighbour.label) ?? "No label"), ` ${neighbour.similarity.toFixed(4)}`),
    ...details,
  );
  button.dataset.number = number;
  return element("li", {}, button);
}

async function explain(neighbour, scroll = false) {
  const turn = ++latest.explanation;
  explained = neighbour.id;
  for (const button of byId("neighbours").querySelectorAll("button")) button.ariaPressed = String(button.value === explained);
  try {
    const why = await (await request(`explain/${neighbour.id}`, focus(), query.image)).json();
    if (turn !== latest.explanation) return;
    showExplanation(why, query.url, neighbour);
    if (scroll) byId("explanation").scrollIntoView({ block: "nearest" });
  } catch (error) {
    if (turn !== latest.explanation) return;
    showError(error.message);
    hideExplanation();
  }
}

function buildControls() {
  const strongest = Math.max(...info.subspaces.map(({ weight }) => weight));
  byId("weights").hidden = info.subspaces.length < 2;
  byId("weights").append(...info.subspaces.map(({ name, weight }) => {
    const slider = element("input", { type: "range", min: 0, max: 100, defaultValue: Math.round(50 * weight / strongest) });
    return element("label", {}, name[0].toUpperCase() + name.slice(1), slider);
  }));
  const findings = info.label_kind === "findings" ? info.classes : [];
  byId("finding").append(...findings.map((value) => element("option", { value }, info.class_names[value] ?? value)));
  byId("finding-row").hidden = !findings.length;
  byId("upload-limit").textContent = `, up to ${uploadLimit()}`;
  byId("masks-row").hidden = !info.has_masks;
}

/** What depends on the cases. A choice that was made stays. */
function showCases() {
  setLabels(info);
  const chosen = new Set(conditions());
  byId("columns").replaceChildren();
  byId("exclude-row").hidden = !("group" in info.filters);
  for (const [name, values] of Object.entries(info.filters)) {
    if (!values || name === "group") continue;
    const options = values.map((value) => element("option", { value, selected: chosen.has(`${name}=${value}`) }, (name === "label" ? className(value) : value) || "(blank)"));
    byId("columns").append(element("label", {}, name, element("select", { name }, element("option", {}, "any"), ...options)));
  }
  const cases = byId("filling").hidden ? `${info.cases.toLocaleString()} cases` : "the gallery";
  if (!query) byId("vote").textContent = `Give an image to search ${cases}, or browse the map.`;
}

function firstFile(event, files) {
  if (!files.length) return;
  event.preventDefault();
  useImage(files[0]);
}

try {
  document.ondragover = document.ondrop = (event) => event.preventDefault();
  byId("file").disabled = true;
  const filled = watchProgress().catch((error) => showError(error.message));
  info = await (await request("info")).json();
  byId("file").disabled = false;
  buildControls();
  showCases();
  byId("weights").onchange = byId("filters").onchange = search;
  byId("masks").onchange = switchMasks;
  byId("file").onchange = (event) => {
    firstFile(event, event.target.files);
    event.target.value = ""; // So that choosing the same file again counts as a change.
  };
  document.onpaste = (event) => firstFile(event, event.clipboardData.files);
  document.ondrop = (event) => firstFile(event, event.dataTransfer.files);
  watchBox(search);
  watchMap(async (id) => {
    await request(`cases/${id}/image`).then(async (response) => useImage(await response.blob(), id), (error) => showError(error.message));
    byId("results-title").scrollIntoView({ block: "nearest" });
  });
  if (await filled) {
    info = await (await request("info")).json();
    showCases();
  }
} catch (error) {
  showError(error.message);
}
