// The dialogs that cover the page: those that hold viewers, and a question to the user.

import { CLOSED, go } from "./address.js";
import { button, byId } from "./dom.js";

/** Make the dialog's Close button and the Escape key go through the address, so that Back and links work. */
export function closesByAddress(dialog) {
  dialog.querySelector(".close").onclick = () => go(CLOSED);
  dialog.oncancel = (event) => {
    event.preventDefault();
    go(CLOSED);
  };
}

export function setOpen(dialog, isOpen) {
  if (isOpen === dialog.open) return;
  if (isOpen) dialog.showModal();
  else dialog.close();
  // The notices move into the open dialog, since a modal dialog hides everything else from sight and from screen readers.
  (document.querySelector("dialog.viewing[open]") ?? document.querySelector("main")).append(byId("notices"));
  if (!isOpen && (document.activeElement === document.body || dialog.contains(document.activeElement))) {
    document.querySelector("main > section:not([hidden]) h2")?.focus({ preventScroll: true });
  }
}

/** Ask a question. `answers` maps each value to its button's text. Resolves to the chosen value, or to "" if none. */
export function ask(question, answers) {
  const dialog = byId("question"), choices = Object.entries({ ...answers, "": "Cancel" });
  dialog.querySelector("p").textContent = question;
  dialog.querySelector("div").replaceChildren(...choices.map(([value, text]) => button(text, { autofocus: !value, onclick: () => dialog.close(value) })));
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}
