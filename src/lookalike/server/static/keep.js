// Saving a search: as a picture, as a table, or on paper.

import { numbersIn, state } from "./address.js";
import { answerInWords } from "./answer.js";
import { getBlob } from "./api.js";
import { nameOf } from "./cards.js";
import { byId, download, fixed } from "./dom.js";
import { filtersInWords } from "./filters.js";
import { className } from "./info.js";
import { reported } from "./notices.js";
import { asking, currentQuery } from "./query.js";
import { saveSheet } from "./sheet.js";

// The number of cases that the layout in print.css fits on one page.
const MOST_PRINTED = 15;
let found = null, parameters = null;

const filtered = () => (state.where.length ? `Filters: ${filtersInWords().map(([words]) => words).join("; ")}.` : "");

export function offerToKeep(...search) {
  [found, parameters] = search;
  byId("keep").hidden = !found;
  byId("printed").textContent = `${filtered()} ${found?.neighbours.length > MOST_PRINTED ? `This page has the first ${MOST_PRINTED}.` : ""}`;
}

byId("print").onclick = () => print();

byId("save-csv").onclick = reported(async () => {
  download(await getBlob(...asking(currentQuery(), "search", { headers: { accept: "text/csv" } })(parameters)), "lookalike-search.csv");
});

byId("save-picture").onclick = reported(async () => {
  const images = [byId("query").querySelector("img"), ...byId("neighbours").querySelectorAll("img")];
  const captions = [
    ["Query", byId("query-title").textContent, state.case && byId("query-facts").firstChild.textContent],
    ...found.neighbours.map((one, index) => [`${index + 1}. ${className(one.label)}`, nameOf(one), `similarity ${fixed(one.similarity)}`]),
  ];
  const notes = [!byId("unfamiliar").hidden && byId("unfamiliar").textContent, answerInWords(found), ...(found.answer?.notes ?? []), byId("results-status").textContent, filtered(), byId("scale").textContent];
  await Promise.all(images.map((image) => image.decode()));
  const cells = images.map((image, index) => ({ image, caption: captions[index], box: index ? null : numbersIn(state.box) }));
  saveSheet(cells, { columns: Math.min(6, cells.length), side: 260, notes, name: "lookalike-search.png" });
});
