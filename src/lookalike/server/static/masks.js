// The view for masks: the cases whose masks are most doubtful, and the masks that have been accepted.

import { state } from "./address.js";
import { EDITS_ON_A_PAGE, caseRoute, getJson, latest, latestEdits, request, routeTo } from "./api.js";
import { card, nameOf } from "./cards.js";
import { button, byId, counted, dateAndTime, element, redraw, whenChanged } from "./dom.js";
import { info, revision } from "./info.js";
import { outline, undoMasks, watchOutlining } from "./outlining.js";

const AT_ONCE = 12;
let offered = [], wanted = EDITS_ON_A_PAGE, isCheckingAll = false;

const checkAllInWords = () => (isCheckingAll ? "Stop scoring" : "Score the remaining cases");

function drawDoubts({ cases, checked, total }) {
  const isRanked = cases.some(({ doubt }) => doubt !== null), part = checked < total ? `${checked.toLocaleString("en")} of ` : "";
  offered = cases;
  byId("unsure-title").textContent = isRanked || !total ? "Doubtful masks" : "Draw these masks";
  byId("unsure-status").textContent = !total ? "No case is waiting for a mask."
    : isRanked ? `The model has scored ${part}${counted(total, "case")}, and is least sure of these. A picture without an outline has an empty mask. Click one to correct it.`
    : "No model predicts masks yet. Click a case to outline its object. About ten masks are a start.";
  Object.assign(byId("check-all"), { hidden: !isRanked || checked >= total, textContent: checkAllInWords() });
  redraw(byId("unsure"), cases.map((one) => card(one, { open: () => outline(one), mask: isRanked || null, isLabelled: "label" in info.filters })), byId("unsure-title"));
}

const showDoubts = latest(async (signal) => {
  let found;
  do {
    found = await getJson("masks/doubts", { count: AT_ONCE, more: isCheckingAll }, { signal });
    isCheckingAll &&= found.checked < found.total && state.view === "masks" && !state.outline;
    drawDoubts(found);
  } while (isCheckingAll);
});

function entry({ number, time, case: one, image }) {
  const name = one ? `${nameOf(one)}${one.has_many_images ? `, image ${image + 1}` : ""}` : "No longer in the gallery", best_image = one?.has_many_images ? image : null;
  // The edit's number keeps the browser from showing the picture of an earlier mask.
  const src = one && routeTo(caseRoute(one.id, "/image"), { mask: true, number: best_image, side: 128, edit: number });
  return element(
    "li",
    {},
    one && button(element("img", { src, alt: `Edit the mask of ${name}`, loading: "lazy" }), { key: `mask ${number}`, className: "picture", onclick: () => outline({ ...one, best_image }) }),
    element("span", {}, name, element("small", {}, dateAndTime(time))),
    button("Undo", { key: `undo mask ${number}`, ariaLabel: `Undo the mask of ${name}`, onclick: undoMasks([number]) }),
  );
}

const showAccepted = latest(async (signal) => {
  const { edits, total, accepted } = await latestEdits("masks", wanted, signal);
  byId("accepted-status").textContent = `${accepted ? `${counted(accepted, "mask")} accepted.` : "None yet."} Accepted masks are saved on the server, and your original files stay as they are.`;
  redraw(byId("accepted"), edits.map(entry), byId("accepted-title"));
  byId("older-masks").hidden = edits.length >= total;
});

const draw = whenChanged(() => Promise.all([showDoubts(), showAccepted()]));
/** SAM takes some seconds to load, which pass while the user chooses a case. A failure shows at its first use. */
const loadSam = whenChanged(() => request("masks/sam", {}, { method: "POST" }).catch(() => {}));

export function showMasks() {
  return info.can_edit && draw(revision)?.then?.(() => void loadSam());
}

/** The offered case that follows the one with this id, or the first if that case is no longer offered. */
function following(id) {
  const next = state.view === "masks" && offered[(offered.findIndex((one) => one.id === id) + 1) % offered.length];
  return next && next.id !== id ? next : null;
}

watchOutlining(following, () => {
  draw.forget();
  return state.view === "masks" && showMasks();
});
byId("check-all").onclick = () => {
  isCheckingAll = !isCheckingAll;
  byId("check-all").textContent = checkAllInWords();
  if (isCheckingAll) showDoubts();
};
byId("older-masks").onclick = () => {
  wanted += EDITS_ON_A_PAGE;
  showAccepted();
};
