// The view for labelling: what to label next, the audit's doubts, and the edits so far.

import { getJson, latest, request } from "./api.js";
import { card } from "./cards.js";
import { button, byId, counted, download, element, redraw, whenChanged } from "./dom.js";
import { className, info, labels, revision } from "./info.js";
import { describeEdit, label, labelForm, undo } from "./labelling.js";
import { reported } from "./notices.js";

const AT_ONCE = 8, MOST_SKIPPED = 400;
let offered = [], waiting = [], skipped = [];

/** Show the cases to label next. They stay until all are labelled, so that no case moves while the user works. */
const showNext = latest(async (signal) => {
  const now = offered.length ? (await getJson("cases", { ids: offered }, { signal })).shelves.flatMap(({ cases }) => cases) : [];
  waiting = offered.flatMap((id) => now.filter((one) => one.id === id && !one.label));
  if (!waiting.length && labels.unlabelled) {
    waiting = await getJson("labels/next", { count: AT_ONCE, skip: skipped }, { signal });
    offered = waiting.map(({ id }) => id);
  }
  byId("next-status").textContent = !labels.unlabelled ? "Every case has a label." : `${counted(labels.unlabelled, "case")} without a label.`;
  byId("skip").hidden = !labels.unlabelled;
  // Keep the labels that the user has chosen but not yet saved.
  const chosen = new Map([...byId("next").querySelectorAll("select")].map((one) => [one.dataset.key, one.selectedOptions[0].text]));
  redraw(byId("next"), waiting.map((one) => card(one, { isLabelled: false, below: labelForm(one.id, () => [one.id]) })), byId("next-title"));
  for (const one of byId("next").querySelectorAll("select")) {
    one.selectedIndex = Math.max(0, [...one.options].findIndex(({ text }) => text === chosen.get(one.dataset.key)));
    one.onchange();
  }
});

const showDoubts = latest(async (signal) => {
  const doubts = await getJson("labels/doubts", { count: AT_ONCE }, { signal });
  byId("doubts-status").textContent = !doubts ? "Run “lookalike audit RUN” to find some, and reload."
    : doubts.length ? "The most doubtful first. Choose a picture to see its neighbours." : "Every doubt of the last audit is answered.";
  redraw(byId("doubts"), (doubts ?? []).map((one) => {
    const answer = (text, given) => button(text, { key: `${text} ${one.id}`, ariaLabel: `${text}: ${className(given)}`, onclick: reported(() => label([one.id], given)) });
    const below = element("div", { className: "actions" }, answer("Keep label", one.label), answer("Accept suggestion", one.suggested));
    return card(one, { lines: [`Suggested: ${className(one.suggested)}`], below });
  }), byId("doubts-title"));
});

function showEdits() {
  byId("edits-status").textContent = `${labels.edited ? `${counted(labels.edited, "case")} edited.` : "None yet."} Edits are kept in the run, and your files stay as they are.`;
  redraw(byId("edits"), labels.history.map((edit) => element(
    "li",
    {},
    element("span", {}, describeEdit(edit), element("small", {}, new Date(edit.time).toLocaleString())),
    button("Undo", { key: `undo ${edit.number}`, ariaLabel: `Undo ${describeEdit(edit)}`, onclick: () => undo(edit.number) }),
  )), byId("edits-title"));
  byId("export").hidden = info.hides_names;
  if (info.hides_names) byId("export-help").textContent = "Names are hidden here. For a table of the labels, run “lookalike labels RUN -o labels.csv”.";
}

const draw = whenChanged(() => Promise.all([showEdits(), showNext(), showDoubts()]));
export const showReview = () => draw(revision);

byId("skip").onclick = () => {
  [skipped, offered] = [waiting.length ? [...skipped, ...offered].slice(-MOST_SKIPPED) : [], []];
  showNext();
};
byId("export").onclick = reported(async () => {
  const response = await request("labels/table");
  download(await response.blob(), "labels.csv");
  byId("export-help").textContent = `To train on image files with it: lookalike run labels.csv ${decodeURIComponent(response.headers.get("run-flags"))} -o NEW_RUN`;
});
