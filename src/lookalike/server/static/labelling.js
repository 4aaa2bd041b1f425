// Giving labels, and taking an edit back.

import { changing, once, untilSettled } from "./actions.js";
import { asJson, getJson } from "./api.js";
import { ask } from "./dialogs.js";
import { counted, element } from "./dom.js";
import { NO_FINDING, className, hasFindings, hasNumbers, info, labels, refreshInfo } from "./info.js";
import { showDone } from "./notices.js";

const NEW = "new", NONE = "none", KNOWN = "=", MOST_NAMED = 5;
/** What the user has chosen and typed in each form, by the form's key. A form that is drawn again gets it back. */
const drafts = new Map();

export const describeEdit = ({ count, labels: given }) => `${counted(count, "case")}: ${given.length > 1 ? "findings changed" : className(given[0])}`;

/** Wrap a handler that changes the run. Its control does nothing more until the page shows the change. */
export const edit = (work) => once(async (event) => {
  await changing(work(event).then(refreshInfo));
  await untilSettled({ keepsFocus: true });
});

const offerUndo = (made) => showDone(`Saved for ${describeEdit(made)}.`, "Undo", undo(made.number));

/** A handler that undoes an edit, and offers to redo it. */
export const undo = (number) => edit(async () => {
  const undone = await getJson(`labels/${number}`, {}, { method: "DELETE" });
  showDone(`Undone for ${describeEdit(undone)}.`, "Redo", edit(async () => offerUndo(await getJson(`labels/${number}`, {}, { method: "PUT" }))));
});

export async function label(ids, text, options = {}) {
  offerUndo(await getJson("labels", {}, asJson("POST", { ids, label: text, ...options })));
}

/**
 * Label cases, but ask before any label is replaced. The server looks for such labels, since another tab may have
 * given them. Resolves to whether anything was saved.
 */
async function labelWithCare(ids, text) {
  try {
    await label(ids, text, { if_labelled: "refuse" });
  } catch (error) {
    if (!error.content?.labels) throw error;
    const inTheWay = Object.entries(error.content.labels).sort(([, a], [, b]) => b - a), count = inTheWay.reduce((sum, [, own]) => sum + own, 0);
    const names = inTheWay.slice(0, MOST_NAMED).map(([name, own]) => `${className(name)} (${own})`).join(", ") + (inTheWay.length > MOST_NAMED ? " and others" : "");
    const which = ids.length > 1 ? `${count} of the ${ids.length} cases ${count > 1 ? "have" : "has"}` : "This case has";
    const answers = { replace: `${text ? "Replace" : "Remove"} ${counted(count, "label")}`, ...(text && error.content.unlabelled && { keep: `Label only the ${error.content.unlabelled} without a label` }) };
    const answer = await ask(`${which} ${text ? "another" : "a"} label already: ${names}.${text ? ` The new label is ${className(text)}.` : ""}`, answers);
    if (!answer) return false;
    await label(ids, text, { if_labelled: answer });
  }
  return true;
}

/**
 * Make the form that labels the cases that `ids` returns. For findings, it adds or removes one finding and keeps each
 * case's other findings. If the form stands beside the one label that it replaces (`isLabelShown`), it does not ask.
 */
export function labelForm(key, ids, { done = () => {}, isLabelShown = false } = {}) {
  const noun = hasFindings() ? "finding" : hasNumbers() ? "value" : "class", choices = [...labels.choices, ...(hasFindings() ? [NO_FINDING] : [])];
  const name = element("input", { type: "text", key: `name ${key}`, ariaLabel: `The new ${noun}`, placeholder: hasNumbers() ? "A number" : "Its name" });
  const choice = element(
    "select",
    { key: `label ${key}`, ariaLabel: "Label" },
    element("option", { value: "" }, hasFindings() ? "Finding…" : "Choose a label…"),
    ...choices.map((one) => element("option", { value: KNOWN + one }, className(one))),
    info.label_kind !== "grades" && element("option", { value: NEW }, `A new ${noun}…`),
    element("option", { value: NONE }, "No label"),
  );
  const showDraft = () => {
    [choice.value, name.value] = drafts.get(key) ?? ["", ""];
    if (choice.selectedIndex < 0) choice.value = "";
    name.hidden = choice.value !== NEW;
  };
  const oninput = () => {
    drafts.set(key, [choice.value, name.value]);
    name.hidden = choice.value !== NEW;
  };
  const onsubmit = edit(async (event) => {
    const text = choice.value === NEW ? name.value.trim() : choice.value === NONE ? "" : choice.value.slice(KNOWN.length), present = event.submitter?.value !== "absent";
    const isFinding = hasFindings() && text !== "" && text !== NO_FINDING, chosen = ids();
    if (!text && choice.value !== NONE) throw new Error(choice.value === NEW ? (hasNumbers() ? "Type the number." : `Give the new ${noun} a name.`) : "Choose a label first.");
    if (!present && !isFinding) throw new Error("Choose the finding to remove.");
    if (isFinding || isLabelShown) await label(chosen, text, { present: isFinding ? present : null });
    else if (!(await labelWithCare(chosen, text))) return;
    drafts.delete(key);
    showDraft();
    done(chosen);
  });
  showDraft();
  const buttons = hasFindings() ? [["Add", "present"], ["Remove", "absent"]] : [["Save label", "present"]];
  return element("form", { className: "label-form", oninput, onsubmit }, choice, name, ...buttons.map(([text, value]) => element("button", { value, key: `${value} ${key}` }, text)));
}
