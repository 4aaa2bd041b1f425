// The mask editor: one case in a viewer, with tools that correct its mask, and a button that accepts it.

import { changing, once } from "./actions.js";
import { CLOSED, go, state } from "./address.js";
import { asJson, caseRoute, getJson, latest, request } from "./api.js";
import { carried } from "./carrying.js";
import { closesByAddress, setOpen } from "./dialogs.js";
import { byId, clamp, counted, debounced, element, whenChanged } from "./dom.js";
import { Drawing } from "./drawing.js";
import { info, refreshInfo } from "./info.js";
import { reported, showDone } from "./notices.js";
import { positionOf } from "./steps.js";
import { Viewer } from "./viewer.js";

const SMALLEST_BOX = 4, NEEDS_SAM = ["box", "add", "remove"];
const ORIGINS = { accepted: "This mask has been accepted.", predicted: "This is the predicted mask.", none: "This image has no mask yet." };
const HELP = {
  box: "Drag a tight box around the object.",
  add: "Click on what the mask should include.",
  remove: "Click on what the mask should leave out.",
  brush: "Paint over what the mask should include.",
  eraser: "Paint over what the mask should leave out.",
  move: "Drag to move the image, and scroll or pinch to zoom.",
};
const dialog = byId("outlining"), viewer = Object.assign(new Viewer(byId("outlined"), "outlined-case"), { offersMask: false });
/** The drawings with changes that have not been accepted, by their image's key. They stay while the page is open. */
const drafts = new Map();
/** The `places` of the drawings that were accepted, by their image's key. The server does not keep them. */
const acceptedPlaces = new Map();
/** The carries so far. Each has the key of its `start`, the step there that it came `after`, and the `count` of images that it changed. */
const carries = [];
/** The image on show: its `key`, its case's `id`, its `number`, and its `drawing` once that has arrived. */
let image = null;
let tool = null, pointer = null, dragStart = null, isCarrying = false, waiting = 0, queue = Promise.resolve();
let following = () => null, changed = () => {};

/** Set the function that gives the case to open after an id, and the function to call after every edit. */
export const watchOutlining = (next, edited) => { [following, changed] = [next, edited]; };
export const outline = (one, options) => go({ ...CLOSED, outline: one.id, image: one.best_image ?? null }, options);

const keyOf = (id, number) => `${id} ${number}`;
/** The numbers of a case's images that have changes. */
const changedIn = (id) => [...drafts.keys()].map((key) => key.split(" ")).filter(([own]) => own === id).map(([, number]) => Number(number));
/** The keys of the drafts whose last step is part of a carry. */
const leftBy = (carry) => [...drafts.keys()].filter((key) => drafts.get(key).lastStep?.carry === carry);
/** The carry that is an image's last step, because it began on that image or because it changed it. */
function lastCarry({ key, drawing: { lastStep } }) {
  return carries.findLast((one) => one.start === key && one.after === lastStep && leftBy(one).length) ?? lastStep?.carry;
}
/** The slices or frames that the image on show is one of, or null if it has no such neighbours. */
function neighbourhood() {
  const stack = image?.drawing && viewer.facts?.has_many_images && positionOf(viewer.display, image.number).stack;
  return stack && stack.count > 1 && ["slice", "frame"].includes(stack.noun) ? stack : null;
}
const structure = () => Math.max(0, byId("structure").selectedIndex);
/** Where the image lies in the viewer's world. A tile lies somewhere on its slide. */
const frame = () => viewer.display.slide?.boxes[viewer.number] ?? [0, 0, ...viewer.size];
const fractions = (point) => point.map((value, axis) => (value - frame()[axis]) / (frame()[axis + 2] - frame()[axis]));
const inPixels = ([x, y]) => [x * image.drawing.width, y * image.drawing.height];
/** The size of one screen pixel in the mask's pixels. */
const unit = () => image.drawing.width / viewer.camera.rectangle(frame())[2];
const radius = () => Math.max(0.75, byId("brush-size").valueAsNumber * unit() / 2);

function show() {
  const drawing = image?.drawing;
  if (drawing?.isChanged) drafts.set(image.key, drawing);
  else if (drawing) drafts.delete(image.key);
  for (const button of byId("mask-tools").children) {
    Object.assign(button, { disabled: !drawing || (!drawing.takes_prompts && NEEDS_SAM.includes(button.value)), ariaPressed: String(button.value === tool) });
  }
  byId("accept-mask").disabled = byId("clear-mask").disabled = !drawing;
  const stack = neighbourhood(), count = image ? changedIn(image.id).length : 0, noun = stack?.noun ?? "image";
  byId("accept-mask").textContent = `Accept${stack ? ` this ${noun}` : ""}${drawing?.isEmpty ? " as empty" : ""}${image && following(image.id) && !viewer.facts?.has_many_images ? " and go on" : ""}`;
  byId("clear-mask").textContent = viewer.facts?.has_many_images ? `Clear this ${noun}` : "Clear";
  byId("carry").textContent = isCarrying ? "Stop carrying" : `Carry to nearby ${noun}s`;
  Object.assign(byId("carry"), { hidden: !isCarrying && !(stack && drawing.takes_prompts), disabled: !isCarrying && drawing?.isEmpty });
  Object.assign(byId("accept-all"), { hidden: !drawing || count <= drawing.isChanged, textContent: `Accept ${counted(count, `changed ${noun}`)}` });
  byId("undo-step").disabled = !drawing || !(drawing.isChanged || lastCarry(image));
  byId("next-mask").hidden = !(image && following(image.id));
  byId("brush-size").parentNode.hidden = !["brush", "eraser"].includes(tool);
  byId("mask-origin").textContent = !drawing ? "" : drawing.isChanged ? "Your changes are not saved until you accept the mask." : drawing.origin === "predicted" && drawing.isEmpty ? "The predicted mask is empty: the model found nothing here." : ORIGINS[drawing.origin];
  byId("mask-help").textContent = !drawing ? image?.fault ?? "" : `${HELP[tool]}${drawing.takes_prompts ? "" : " Boxes and clicks need the extra “sam” on the server."}`;
  viewer.tool = drawing && tool !== "move" ? TOOLS[tool] : null;
  viewer.redraw();
}

/** Run the steps of an edit in the order in which they were asked for, each on the image that was then on show. */
function inTurn(work) {
  const own = image;
  waiting++;
  queue = changing(queue.then(reported(() => work(own.drawing, own))).finally(() => {
    waiting--;
    if (own.drawing.isChanged) drafts.set(own.key, own.drawing);
    show();
  }));
  return queue;
}

function correction({ id, number, drawing: { width, height } }, { runs, box, clicks }) {
  return [caseRoute(id, "/correction"), { number, window: viewer.windowing.value }, asJson("POST", { width, height, runs: [runs], box, clicks })];
}

/** Give SAM a new box, or one more click. */
function point({ box = null, click = null }) {
  const active = structure();
  inTurn(async (drawing, own) => {
    const earlier = !box && drawing.prompt?.structure === active ? drawing.prompt : { structure: active, runs: drawing.runs[active], box, clicks: [] };
    const prompt = { ...earlier, clicks: [...earlier.clicks, click].filter(Boolean) }, { runs } = await getJson(...correction(own, prompt));
    drawing.beginStep({ prompt: prompt.box || prompt.clicks.some(([, , isInside]) => isInside) ? prompt : null });
    drawing.replace(active, runs[0]);
    if (box || click[2]) drawing.workAt(active, { box, point: click?.slice(0, 2) });
  });
}

/** Wrap a tool's actions, which get the start of the drag and the pointer's last and new place, as fractions. */
function dragging({ start = () => {}, drag = () => {}, end = () => {} }) {
  const moveTo = (world) => {
    const last = pointer;
    pointer = fractions(world);
    viewer.redraw();
    return last;
  };
  return {
    down(world, event) {
      moveTo(world);
      dragStart = event.button || start(pointer) === false ? null : pointer;
    },
    move(world) {
      const last = moveTo(world);
      if (dragStart) drag(last, pointer);
    },
    up(world, event) {
      moveTo(world);
      if (dragStart && event.type === "pointerup") end(dragStart, pointer);
      dragStart = null;
      show();
    },
  };
}

const boxBetween = (a, b) => [Math.min, Math.max].flatMap((end) => [0, 1].map((axis) => clamp(end(a[axis], b[axis]), 0, 1)));
const clicking = (isInside) => dragging({ end: (_, at) => at.every((value) => value >= 0 && value <= 1) && point({ click: [...at, isInside] }) });

function painting(value) {
  const paint = (from, to) => {
    image.drawing.stroke(structure(), inPixels(from), inPixels(to), radius(), value);
    if (value) image.drawing.workAt(structure(), { point: to });
  };
  const start = (at) => {
    if (waiting) return false; // SAM's answer would replace the stroke.
    image.drawing.beginStep();
    drafts.set(image.key, image.drawing);
    paint(at, at);
  };
  return dragging({ start, drag: paint });
}

function drawnBox(from, to) {
  const box = boxBetween(from, to);
  if (Math.min(...inPixels([box[2] - box[0], box[3] - box[1]])) >= SMALLEST_BOX * unit()) point({ box });
}

const TOOLS = { box: dragging({ end: drawnBox }), add: clicking(true), remove: clicking(false), brush: painting(1), eraser: painting(0) };

viewer.overlays.add((pen) => {
  const drawing = image?.drawing;
  if (!drawing) return;
  const [left, top, right, bottom] = frame(), size = unit(), box = tool === "box" && dragStart ? boxBetween(dragStart, pointer) : drawing.prompt?.box;
  const circle = (at, length) => (pen.beginPath(), pen.arc(...inPixels(at), length, 0, 2 * Math.PI), pen.stroke());
  pen.transform((right - left) / drawing.width, 0, 0, (bottom - top) / drawing.height, left, top);
  if (!byId("show-mask").checked) return;
  drawing.draw(pen, size, structure());
  Object.assign(pen, { strokeStyle: "#fff", lineWidth: 1.5 * size, shadowColor: "#000", shadowBlur: 2 });
  if (box) pen.strokeRect(...inPixels(box), ...inPixels([box[2] - box[0], box[3] - box[1]]));
  if (pointer && ["brush", "eraser"].includes(tool)) circle(pointer, radius());
  for (const [x, y, isInside] of drawing.prompt?.clicks ?? []) {
    circle([x, y], 4 * size);
    Object.assign(pen, { fillStyle: isInside ? "#2f9bea" : "#e5322d" }).fill();
  }
});

/** SAM's slow part needs only the image, so it starts before the user has drawn anything. A failure shows at first use. */
const prepareSam = debounced(() => {
  const drawing = image?.drawing;
  if (drawing?.takes_prompts) request(...correction(image, { runs: [drawing.width * drawing.height], clicks: [] })).catch(() => {});
}, 150);

/** An image's drawing with its changes so far, which may also arrive while its mask is loading. */
async function drawingOf(id, number, signal) {
  const key = keyOf(id, number), mask = drafts.has(key) ? null : await getJson(caseRoute(id, "/mask"), { number }, { signal });
  return drafts.get(key) ?? new Drawing({ ...mask, places: (mask.origin === "accepted" && acceptedPlaces.get(key)) || {} });
}

/** Give the neighbouring slices changes that the user can look through. Masks that were accepted stay as they are. */
function carry() {
  const stack = neighbourhood(), options = { stack, structure: structure(), window: viewer.windowing.value };
  isCarrying = true;
  inTurn(async (_, own) => {
    const reached = [own.number], step = { start: own.key, after: own.drawing.lastStep, count: 0 };
    let kept = "";
    carries.push(step);
    try {
      for await (const { number, drawing, runs, point } of carried(own, { ...options, drawingOf: (number) => drawingOf(own.id, number) })) {
        if (!isCarrying || image?.id !== own.id) break;
        reached.push(number);
        if (drawing.origin === "accepted") {
          kept = " Those that were accepted before stay as they are.";
          continue;
        }
        step.count++;
        drawing.beginStep({ carry: step });
        drawing.replace(options.structure, runs);
        drawing.workAt(options.structure, { point });
        drafts.set(keyOf(own.id, number), drawing);
        if (image.number === number) image.drawing = drawing;
        show();
      }
    } finally {
      isCarrying = false;
    }
    const [from, to] = [Math.min, Math.max].map((end) => end(...reached) - stack.first + 1);
    if (image?.id === own.id) showDone(from === to ? `The mask was not extended beyond this ${stack.noun}.` : `Mask extended to ${stack.noun}s ${from} to ${to}. Look at each before you accept them.${kept}`);
  });
  show();
}

/** Take back an image's last step. A carry is taken back on all images that have not been edited or accepted since. */
function undoStep(_, own) {
  const step = lastCarry(own), keys = step ? leftBy(step) : [own.key];
  for (const key of keys) {
    drafts.get(key)?.undo();
    if (!drafts.get(key)?.isChanged) drafts.delete(key);
  }
  if (step) showDone(`The carry is undone.${keys.length < step.count ? " Masks that you have edited or accepted since stay as they are." : ""}`);
}

const loadMask = latest(async (signal, own) => {
  try {
    own.drawing = await drawingOf(own.id, own.number, signal);
  } catch (error) {
    if (!signal.aborted) own.fault = error.message;
    return show();
  }
  const { structures, takes_prompts } = own.drawing, choice = byId("structure"), chosen = choice.value;
  choice.replaceChildren(...structures.map((name) => element("option", { value: name, selected: name === chosen }, name)));
  choice.parentNode.hidden = structures.length < 2;
  tool ??= takes_prompts ? "box" : "brush";
  show();
  prepareSam();
});

/** Load the mask of the picture that has arrived in the viewer. */
function followViewer({ isStale = false } = {}) {
  const { subject, facts, display } = viewer, isOwn = display?.own_image === null || display?.own_image === viewer.number;
  const number = viewer.number === null || !isOwn ? null : facts.has_many_images ? viewer.number : 0, key = subject && keyOf(subject.id, number);
  if (key === image?.key && !isStale) return prepareSam();
  loadMask.abort();
  [image, dragStart] = [subject && { key, id: subject.id, number }, null];
  if (image && number !== null) loadMask(image);
  else if (image && viewer.size) image.fault = "Masks are drawn on the case’s own images. Go back to one of them.";
  show();
}

const load = latest(async (signal, id, number) => {
  await viewer.open({ id }, signal);
  await viewer.show(number ?? (viewer.display.slide ? 0 : null));
});
const loadIfChanged = whenChanged((id, number) => load(id, number));

/** Show or close the editor for the case that the address names. */
export function showOutlining() {
  setOpen(dialog, Boolean(state.outline && info.can_edit));
  if (dialog.open) return loadIfChanged(state.outline, state.image ? Number(state.image) : null);
  load.abort();
  loadIfChanged.forget();
  if (viewer.subject) viewer.close();
}

async function afterEdit() {
  if (dialog.open) followViewer({ isStale: true });
  await Promise.all([refreshInfo(), changed()]);
}

const masksAre = ({ length }) => (length > 1 ? `${length} masks are` : "The mask is");

/** Undo or redo the edits with these numbers. Resolves to their numbers, which are new after a redo. */
async function repeated(numbers, method) {
  const done = [];
  for (const number of numbers) done.push((await getJson(`masks/${number}`, {}, { method })).number);
  return done;
}

function offerUndo(numbers) {
  showDone(`${masksAre(numbers)} accepted.`, "Undo", undoMasks(numbers));
  return afterEdit();
}

/** A handler that undoes the edits with these numbers, and offers to redo them. */
export const undoMasks = (numbers) => once(() => changing(repeated(numbers, "DELETE").then(() => {
  showDone(`${masksAre(numbers)} no longer accepted.`, "Redo", once(() => changing(repeated(numbers, "PUT").then(offerUndo))));
  return afterEdit();
})));

/** Save an image's drawing, and resolve to the number of that edit. `own` is the image that was on show. */
async function accept(own, number, drawing) {
  const { width, height, structures, runs } = drawing;
  const edit = await getJson(caseRoute(own.id, "/mask"), { number }, asJson("PUT", { width, height, structures, runs }));
  for (const one of [own, image]) if (one?.key === keyOf(own.id, number)) one.drawing = new Drawing({ ...drawing, prompt: null, runs, origin: "accepted" });
  acceptedPlaces.set(keyOf(own.id, number), drawing.places);
  drafts.delete(keyOf(own.id, number));
  return edit.number;
}

byId("accept-mask").onclick = once(() => inTurn(async (drawing, own) => {
  const next = !viewer.facts?.has_many_images && following(own.id), number = await accept(own, own.number, drawing);
  if (next && image === own) outline(next, { replace: true });
  await offerUndo([number]);
}));
byId("accept-all").onclick = once(() => inTurn(async (_, own) => {
  const numbers = [];
  for (const number of changedIn(own.id)) numbers.push(await accept(own, number, drafts.get(keyOf(own.id, number))));
  if (numbers.length) await offerUndo(numbers);
}));
byId("carry").onclick = () => (isCarrying ? (isCarrying = false) : carry());
byId("next-mask").onclick = () => outline(following(image.id), { replace: true });
byId("undo-step").onclick = () => inTurn(undoStep);
byId("clear-mask").onclick = () => inTurn((drawing) => {
  drawing.beginStep();
  drawing.replace(structure(), [drawing.width * drawing.height]);
});
for (const button of byId("mask-tools").children) {
  button.onclick = () => {
    [tool, byId("show-mask").checked] = [button.value, true];
    show();
  };
}
byId("structure").onchange = byId("show-mask").onchange = show;
dialog.onkeydown = (event) => event.key === "z" && (event.ctrlKey || event.metaKey) && byId("undo-step").click();
viewer.canvas.addEventListener("pointerleave", () => dragStart || ((pointer = null), viewer.redraw()));
viewer.addEventListener("shown", () => followViewer());
closesByAddress(dialog);
addEventListener("beforeunload", (event) => drafts.size && event.preventDefault());
