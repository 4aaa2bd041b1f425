// The list of label edits: for each case its picture, its old label and its new label.

import { once } from "./actions.js";
import { EDITS_ON_A_PAGE, getJson, latest, latestEdits } from "./api.js";
import { look, nameOf, previewOf } from "./cards.js";
import { button, byId, counted, dateAndTime, element, redraw } from "./dom.js";
import { className, labels } from "./info.js";
import { describeEdit, undo } from "./labelling.js";

const CHANGES_AT_ONCE = 50;
let wanted = EDITS_ON_A_PAGE;

const change = (number) => ({ case: one, old, new: given }) => element(
  "li",
  {},
  button(element("img", { src: previewOf(one.id), alt: `Enlarge ${nameOf(one)}`, loading: "lazy" }), { key: `edited ${number} ${one.id}`, onclick: () => look(one) }),
  element("span", {}, element("small", {}, nameOf(one)), old === given ? `${className(old)}, confirmed` : `${className(old)} → `, old !== given && element("b", {}, className(given))),
);

function entry(edit) {
  const list = element("ul", {}, ...edit.changes.map(change(edit.number))), more = button("", { key: `changes ${edit.number}`, className: "link" });
  const offerMore = () => Object.assign(more, { hidden: list.children.length >= edit.cases, textContent: `Show the other ${counted(edit.cases - list.children.length, "case")}` });
  more.onclick = once(async () => {
    const changes = (await getJson(`labels/edits/${edit.number}`, { offset: list.children.length, limit: CHANGES_AT_ONCE })).map(change(edit.number));
    list.append(...changes);
    changes[0]?.firstChild.focus({ preventScroll: true });
    offerMore();
  });
  offerMore();
  const title = element("small", {}, `${edit.cases ? counted(edit.cases, "case") : `${describeEdit(edit)}, no longer in the gallery`} · ${dateAndTime(edit.time)}`);
  return element("li", {}, element("div", {}, title, button("Undo", { key: `undo ${edit.number}`, ariaLabel: `Undo ${describeEdit(edit)}`, onclick: undo(edit.number) })), list, more);
}

export const showEdits = latest(async (signal) => {
  const { edits, total } = await latestEdits("labels/edits", wanted, signal);
  byId("edits-status").textContent = `${labels.edited ? `${counted(labels.edited, "case")} edited.` : "None yet."} Edits are saved on the server, and your original files stay as they are.`;
  redraw(byId("edits"), edits.map(entry), byId("edits-title"));
  byId("older-edits").hidden = edits.length >= total;
});

byId("older-edits").onclick = () => {
  wanted += EDITS_ON_A_PAGE;
  showEdits();
};
