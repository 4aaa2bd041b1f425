// The gallery as a grid: one row for each facet (a "shelf" in the API), or all cases of one facet.

import { afterPause } from "./actions.js";
import { go, link, state } from "./address.js";
import { getJson, latest } from "./api.js";
import { card } from "./cards.js";
import { byId, counted, element, redraw, whenChanged } from "./dom.js";
import { classDots, info, revision } from "./info.js";
import { shelfName, sorting } from "./sorting.js";

const IN_A_ROW = 8, ON_A_PAGE = 48;
let loaded = { asked: null, count: 0 };

const cardOf = (one) => card(one, { isLabelled: "label" in info.filters && (sorting().by !== "label" || info.label_kind === "findings") });

function row({ key, total, cases }) {
  const title = element("h3", {}, ...(sorting().by === "label" ? classDots(key) : []), shelfName(key));
  const all = link(() => ({ shelf: key }), { key: `shelf ${key}`, ariaLabel: `Show all of ${shelfName(key)}` }, "Show all");
  const bar = element("div", { className: "bar" }, title, element("p", { className: "hint" }, counted(total, "case")), all);
  return element("div", { className: "shelf short" }, bar, element("ul", { className: "cards" }, ...cases.map(cardOf)));
}

async function drawRows(signal, asked) {
  const { total, shelves, left_out } = await getJson("cases", { ...asked, limit: IN_A_ROW }, { signal });
  if (shelves.length < 2) return drawWhole(signal, asked);
  redraw(byId("shelves"), shelves.map(row), byId("gallery-title"));
  byId("more-cases").hidden = true;
  showTotal(total, left_out ? ` The ${left_out.toLocaleString("en")} smallest rows are left out: reach them with a filter.` : "");
}

/** Draw one facet in full. After an edit, draw as many cases as before, so that the page keeps its scroll position. */
async function drawWhole(signal, asked, more = 0) {
  const isSame = loaded.asked === JSON.stringify(asked), list = byId("shelves").querySelector(":scope > .cards");
  const start = more && list ? list.children.length : 0, wanted = isSame ? Math.max(ON_A_PAGE, loaded.count + more) : ON_A_PAGE, cases = [];
  let total = Infinity;
  for (let offset = start; offset < Math.min(wanted, total); offset += ON_A_PAGE) {
    const [shelf] = (await getJson("cases", { ...asked, offset, limit: ON_A_PAGE }, { signal })).shelves;
    cases.push(...(shelf?.cases ?? []));
    total = shelf?.total ?? 0;
  }
  const cards = cases.map(cardOf), back = asked.shelf !== undefined && element("div", { className: "bar" }, link(() => ({ shelf: null }), { key: "shelves" }, "← Back to all rows"));
  if (start) list.append(...cards);
  else redraw(byId("shelves"), [back, element("ul", { className: "cards" }, ...cards)], byId("gallery-title"));
  if (start) cards[0]?.firstChild.focus();
  loaded = { asked: JSON.stringify(asked), count: start + cases.length };
  byId("more-cases").hidden = loaded.count >= total;
  showTotal(total);
}

function showTotal(total, note = "") {
  byId("gallery-status").textContent = total ? `${counted(total, "case")}.${note}` : info.cases ? "No case passes the filters." : "The gallery is empty.";
}

const load = latest(async (signal, asked, more = 0) => {
  byId("shelves").ariaBusy = String(!more);
  try {
    await (more || asked.shelf !== undefined || !(asked.by || asked.clusters) ? drawWhole : drawRows)(signal, asked, more);
  } catch (error) {
    if (!signal.aborted) {
      for (const id of ["shelves", "gallery-status"]) byId(id).replaceChildren();
      draw.forget();
    }
    throw error;
  } finally {
    if (!signal.aborted) byId("shelves").ariaBusy = "false";
  }
});

const asked = () => ({ ...sorting(), name: state.name, shelf: state.shelf });
const draw = whenChanged((own) => load(own));

export function showGrid() {
  byId("intro").hidden = state.shelf !== undefined;
  byId("gallery-title").textContent = state.shelf === undefined ? "Gallery" : shelfName(state.shelf);
  byId("name").hidden = info.hides_names;
  if (byId("name").value.trim() !== (state.name ?? "")) byId("name").value = state.name ?? "";
  return draw(asked(), revision);
}

byId("more-cases").onclick = () => load(asked(), ON_A_PAGE);
byId("name").oninput = afterPause(() => state.view === "gallery" && go({ name: byId("name").value.trim() || null }, { replace: Boolean(state.name) }), 250);
