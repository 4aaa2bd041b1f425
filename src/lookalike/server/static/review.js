// The view for labelling: what to label next, the audit's doubts, and the way to a new training.

import { once } from "./actions.js";
import { link, toView } from "./address.js";
import { getJson, latest, request } from "./api.js";
import { card } from "./cards.js";
import { button, byId, counted, download, element, redraw, whenChanged } from "./dom.js";
import { showEdits } from "./edits.js";
import { className, info, labels, revision } from "./info.js";
import { edit, label, labelForm } from "./labelling.js";

const AT_ONCE = 8, MOST_SKIPPED = 400;
const WHAT_RUN_IS = "RUN stands for the folder that was given to “lookalike serve”.";
let offered = [], waiting = [], skipped = [];

/** Show the cases to label next. They stay until all are labelled, so that no new case appears while the user works. */
const showNext = latest(async (signal) => {
  const now = offered.length ? (await getJson("cases", { ids: offered }, { signal })).shelves.flatMap(({ cases }) => cases) : [];
  waiting = offered.flatMap((id) => now.filter((one) => one.id === id && !one.label));
  if (!waiting.length && labels.unlabelled) {
    waiting = await getJson("labels/next", { count: AT_ONCE, skip: skipped }, { signal });
    offered = waiting.map(({ id }) => id);
  }
  byId("next-status").textContent = !labels.unlabelled ? "Every case has a label. To change a label, tick the case in the gallery." : `${counted(labels.unlabelled, "case")} without a label. Labels for these would teach the model most.`;
  byId("skip").hidden = !labels.unlabelled;
  redraw(byId("next"), waiting.map((one) => card(one, { open: "look", isLabelled: false, below: labelForm(one.id, () => [one.id]) })), byId("next-title"));
});

const showDoubts = latest(async (signal) => {
  const doubts = await getJson("labels/doubts", { count: AT_ONCE }, { signal });
  byId("doubts-status").textContent = !doubts ? `To find labels that may be wrong, run “lookalike audit RUN” in a terminal, and reload this page. ${WHAT_RUN_IS}`
    : doubts.length ? "The model would label these cases differently. The most doubtful comes first." : "Every doubt of the last audit is answered.";
  redraw(byId("doubts"), (doubts ?? []).map((one) => {
    const answer = (text, given) => button(text, { key: `${text} ${one.id}`, ariaLabel: `${text}: ${className(given)}`, onclick: edit(() => label([one.id], given)) });
    const below = element("div", { className: "actions" }, answer("Keep label", one.label), answer("Accept suggestion", one.suggested));
    return card(one, { open: "look", lines: [`Suggested: ${className(one.suggested)}`], below });
  }), byId("doubts-title"));
});

const draw = whenChanged(() => {
  redraw(byId("edited-link"), [labels.edited > 0 && link(() => ({ ...toView("gallery"), where: [], name: null, edited: 1 }), { key: "edited" }, "Show the edited cases in the gallery")]);
  byId("export").hidden = info.hides_names;
  if (info.hides_names) byId("export-help").textContent = `Names are hidden here. For a table of the labels, run “lookalike labels RUN -o labels.csv”. ${WHAT_RUN_IS}`;
  return Promise.all([showEdits(), showNext(), showDoubts()]);
});

export function showReview() {
  byId("label-view").classList.toggle("off", !info.can_edit);
  return info.can_edit && draw(revision);
}

byId("skip").onclick = () => {
  [skipped, offered] = [waiting.length ? [...skipped, ...offered].slice(-MOST_SKIPPED) : [], []];
  showNext();
};
byId("export").onclick = once(async () => {
  const response = await request("labels/table");
  download(await response.blob(), "labels.csv");
  const command = `lookalike run labels.csv ${decodeURIComponent(response.headers.get("run-flags"))} -o NEW_RUN`;
  byId("export-help").replaceChildren("To train a new model on the downloaded file, run ", element("code", {}, command), " in a terminal. NEW_RUN stands for a new folder, so the present model stays as it is.");
});
