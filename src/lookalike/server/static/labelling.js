// Giving labels, and taking an edit back.

import { getJson } from "./api.js";
import { counted, element } from "./dom.js";
import { NO_FINDING, className, hasFindings, hasNumbers, info, labels, refreshInfo } from "./info.js";
import { reported, showDone } from "./notices.js";

const NEW = "new", NONE = "none";

export const describeEdit = ({ count, labels: given }) => `${counted(count, "case")}: ${given.length > 1 ? "findings changed" : className(given[0])}`;

export async function label(ids, text, present = null) {
  const body = JSON.stringify({ ids, label: text, present });
  const edit = await getJson("labels", {}, { method: "POST", body, headers: { "content-type": "application/json" } });
  showDone(`Saved for ${describeEdit(edit)}.`, () => undo(edit.number));
  await refreshInfo();
}

export const undo = reported(async (number) => {
  showDone(`Undone for ${describeEdit(await getJson(`labels/${number}`, {}, { method: "DELETE" }))}.`);
  await refreshInfo();
});

/**
 * Make the form that labels cases. For findings, it adds or removes one finding and keeps each case's other findings.
 */
export function labelForm(key, ids, done = () => {}) {
  const noun = hasFindings() ? "finding" : hasNumbers() ? "value" : "class", choices = [...labels.choices, ...(hasFindings() ? [NO_FINDING] : [])];
  const name = element("input", { type: "text", hidden: true, ariaLabel: `The new ${noun}`, placeholder: hasNumbers() ? "A number" : "Its name" });
  const choice = element(
    "select",
    { key: `label ${key}`, ariaLabel: "Label", onchange: () => { name.hidden = choice.value !== NEW; } },
    element("option", { value: "" }, "Label as…"),
    ...choices.map((one, value) => element("option", { value }, className(one))),
    info.label_kind !== "grades" && element("option", { value: NEW }, `A new ${noun}…`),
    element("option", { value: NONE }, "No label"),
  );
  const onsubmit = reported(async (event) => {
    event.preventDefault();
    const text = choice.value === NEW ? name.value.trim() : choices[choice.value] ?? "", present = event.submitter?.value !== "absent";
    const isFinding = hasFindings() && text !== "" && text !== NO_FINDING;
    if (!text && choice.value !== NONE) throw new Error(choice.value === NEW ? (hasNumbers() ? "Type the number." : `Give the new ${noun} a name.`) : "Choose a label first.");
    if (!present && !isFinding) throw new Error("Choose the finding to remove.");
    await label(ids(), text, isFinding ? present : null);
    done();
  });
  const buttons = hasFindings() ? [["Add", "present"], ["Remove", "absent"]] : [["Save", "present"]];
  return element("form", { className: "label-form", onsubmit }, choice, name, ...buttons.map(([text, value]) => element("button", { value, key: `${value} ${key}` }, text)));
}
