// The user's own images. They stay in this tab's memory, so that Back returns to them, and are gone after a reload.

import { go, toQuery } from "./address.js";
import { byId } from "./dom.js";
import { reported, whileBusy } from "./notices.js";
import { zipped } from "./zip.js";

export const uploads = new Map();

/** The files in a dropped file or folder. A browser lists a folder in batches. */
async function filesIn(entry) {
  if (entry.isFile) return [await new Promise((resolve, reject) => entry.file(resolve, reject))];
  const reader = entry.createReader(), files = [];
  for (let batch; (batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length;) {
    files.push(...(await Promise.all(batch.map(filesIn))).flat());
  }
  return files;
}

/** Search by one file, or by several files as one case. `entries` are given if any of the files is a folder. */
const searchBy = reported(async (event, chosen, entries = null) => {
  if (!chosen.length) return;
  event.preventDefault();
  const files = entries ? (await Promise.all(entries.map(filesIn))).flat() : [...chosen];
  if (!files.length) throw new Error("The folder is empty.");
  const upload = String(Math.random()).slice(2);
  uploads.set(upload, files.length > 1 ? await whileBusy(zipped(files)) : files[0]);
  go(toQuery({ upload }));
});

export function watchUploads() {
  byId("file").disabled = false;
  byId("file").onchange = (event) => {
    searchBy(event, event.target.files);
    event.target.value = ""; // So that choosing the same file again counts as a change.
  };
  document.onpaste = (event) => searchBy(event, event.clipboardData.files);
  document.ondrop = (event) => {
    const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
    searchBy(event, event.dataTransfer.files, entries.some((entry) => entry.isDirectory) ? entries : null);
  };
}

document.ondragover = document.ondrop = (event) => event.preventDefault();
// Forbid dragging the page's pictures, since dropping one would upload its thumbnail as a query.
document.ondragstart = (event) => event.target.tagName !== "IMG";
