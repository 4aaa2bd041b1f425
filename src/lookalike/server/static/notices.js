// Errors, confirmations and the busy sign. They float, so that they are in sight wherever the page is scrolled to.

import { byId } from "./dom.js";

const MILLISECONDS_SHOWN = 10_000;
let waiting = 0, timer = null;

function show(id, text) {
  byId(id).hidden = !text;
  byId(id).querySelector("span").textContent = text ?? "";
}

export function showError(text) {
  show("error", text);
  if (text) show("done", null);
}

/** Confirm an action. The notice may have a button, such as Undo, with its `action` and its handler. */
export function showDone(text, action = null, onclick = null) {
  showError(null);
  show("done", text);
  Object.assign(byId("done").querySelector(".undo"), { hidden: !action, textContent: action, onclick });
  clearTimeout(timer);
  timer = setTimeout(() => byId("done").contains(document.activeElement) || show("done", null), MILLISECONDS_SHOWN);
}

export async function whileBusy(promise) {
  byId("busy").hidden = !++waiting;
  try {
    return await promise;
  } finally {
    byId("busy").hidden = !--waiting;
  }
}

/** Wrap `work` so that its errors are shown to the user. A request that was aborted by a newer one is not an error. */
export const reported = (work) => async (...values) => {
  try {
    return await work(...values);
  } catch (error) {
    if (error.name !== "AbortError") showError(error.message);
    if (error instanceof TypeError || error instanceof ReferenceError) throw error;
  }
};

for (const id of ["error", "done"]) byId(id).lastElementChild.onclick = () => show(id, null);
