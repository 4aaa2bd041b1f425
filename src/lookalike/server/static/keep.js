// Saving a search: as a picture, as a table, or on paper. Each waits for the search that the user last asked for.

import { once, untilSettled } from "./actions.js";
import { caseRoute, getBlob, getJson } from "./api.js";
import { nameOf, pictureOf } from "./cards.js";
import { byId, download, fixed, plain } from "./dom.js";
import { className, info } from "./info.js";
import { asking } from "./query.js";
import { SCALE, circumstances, filtersOf, predictionInWords, warningsOf } from "./record.js";
import { shownSearch } from "./search.js";
import { saveSheet } from "./sheet.js";
import { positionInWords, positionOf } from "./steps.js";
import { windowInWords } from "./windowing.js";

// The number of cases that the layout in print.css fits on one page.
const MOST_PRINTED = 15;

/** The settled search, with what its query is called, and the window and the slice that the query is shown in. */
async function searchToKeep() {
  await untilSettled();
  const search = shownSearch();
  if (!search?.found.neighbours.length) throw new Error("The search has no results, so nothing was saved.");
  const { query } = search, [facts, display] = await Promise.all([query.id && getJson(caseRoute(query.id)), getJson(...asking(query, "display")())]);
  const isStack = display.images > 1 && !display.slide && display.own_image === null, number = isStack ? display.stacks[0].count >> 1 : null;
  return {
    ...search,
    name: facts ? nameOf(facts) : query.name,
    label: facts?.label && className(facts.label),
    number,
    place: isStack && positionInWords(display, positionOf(display, number)),
    window: windowInWords(display.tones),
  };
}

/** A spreadsheet would run a text that starts like a formula, so such a text gets a quote in front. */
function csvCell(value) {
  const text = typeof value === "number" ? String(value) : (value ?? "").replace(/^[=+\-@\t\r']/, "'$&");
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

/** The results as a table. The circumstances stand in every row, so that they survive sorting and joining. */
function asCsv(search) {
  const { neighbours } = search.found, hasSome = ([, cell]) => neighbours.some((one, index) => (cell(one, index) ?? "") !== "");
  const own = Object.entries({
    rank: (_, index) => index + 1,
    name: nameOf,
    label: (one) => one.label && className(one.label),
    label_in_data: (one) => (one.label && className(one.label) !== one.label ? one.label : null),
    similarity: (one) => Number(one.similarity.toFixed(6)),
    [info.group_noun]: (one) => one.group,
    best_image: (one) => one.best_image_title,
    seconds: (one) => one.seconds,
    id: (one) => one.id,
  }).filter(hasSome);
  const shared = Object.entries({
    query: search.name, search: search.summary, filters: filtersOf(search), window: search.window, prediction: predictionInWords(search), warnings: warningsOf(search).join(" "),
  }).map(([title, text]) => [title, () => text]);
  const taken = [...own, ...shared].map(([title]) => title);
  const kept = [...new Set(neighbours.flatMap(({ columns }) => Object.keys(columns)))].map((title) => [taken.includes(title) ? `column ${title}` : title, (one) => plain(one.columns[title] ?? "")]);
  const columns = [...own, ...kept, ...shared], rows = [columns.map(([title]) => title), ...neighbours.map((one, index) => columns.map(([, cell]) => cell(one, index)))];
  // Without a byte order mark, Excel reads the file in the system's encoding and not as UTF-8.
  return new Blob(["\ufeff", ...rows.map((cells) => `${cells.map(csvCell).join()}\r\n`)], { type: "text/csv" });
}

byId("save-csv").onclick = once(async () => download(asCsv(await searchToKeep()), "lookalike-search.csv"));

byId("save-picture").onclick = once(async () => {
  const search = await searchToKeep(), { query, mask, number, found: { neighbours } } = search;
  const blobs = await Promise.all([getBlob(...asking(query, "image")({ mask, number })), ...neighbours.map((one) => getBlob(...pictureOf(one, mask)))]);
  const captions = [
    ["Query", search.name, search.label && `labelled ${search.label}`, search.place],
    ...neighbours.map((one, index) => [`${index + 1}. ${"label" in info.filters ? className(one.label) : ""}`, nameOf(one), `similarity ${fixed(one.similarity)}`, one.best_image_title]),
  ];
  const images = await Promise.all(blobs.map((blob) => createImageBitmap(blob)));
  const cells = images.map((image, index) => ({ image, caption: captions[index], box: index ? null : search.focus.box }));
  const notes = [search.window, mask && "The outlines are predicted masks, except where one was accepted.", ...circumstances(search), SCALE];
  saveSheet(cells, { columns: Math.min(6, cells.length), side: 260, notes, name: "lookalike-search.png" });
});

byId("print").onclick = once(async () => {
  await untilSettled();
  print();
});

onbeforeprint = () => {
  const search = shownSearch();
  byId("printed").textContent = search ? `Filters: ${filtersOf(search)}. ${search.found.neighbours.length > MOST_PRINTED ? `This page has the first ${MOST_PRINTED}.` : ""}` : "";
};
