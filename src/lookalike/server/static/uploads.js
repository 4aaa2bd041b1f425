// The user's own images. They stay in this tab's memory, so that Back returns to them, and are gone after a reload.

import { go, toQuery } from "./address.js";
import { byId } from "./dom.js";

export const uploads = new Map();

function searchByFirst(event, files) {
  if (!files.length) return;
  event.preventDefault();
  const upload = String(Math.random()).slice(2);
  uploads.set(upload, files[0]);
  go(toQuery({ upload }));
}

export function watchUploads() {
  byId("file").disabled = false;
  byId("file").onchange = (event) => {
    searchByFirst(event, event.target.files);
    event.target.value = ""; // So that choosing the same file again counts as a change.
  };
  document.onpaste = (event) => searchByFirst(event, event.clipboardData.files);
  document.ondrop = (event) => searchByFirst(event, event.dataTransfer.files);
}

document.ondragover = document.ondrop = (event) => event.preventDefault();
// Forbid dragging the page's pictures, since dropping one would upload its thumbnail as a query.
document.ondragstart = (event) => event.target.tagName !== "IMG";
