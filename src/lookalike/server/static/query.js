// The query, which is an upload or a case of the gallery: its picture, its facts, and the requests that it goes with.

import { CLOSED, go, state } from "./address.js";
import { caseRoute, getBlob, getJson, latest } from "./api.js";
import { showBox } from "./box.js";
import { factsInWords, nameInParts } from "./cards.js";
import { byId, element, redraw, whenChanged } from "./dom.js";
import { classDots, className, info, labels, revision } from "./info.js";
import { labelForm } from "./labelling.js";
import { uploads } from "./uploads.js";

/** The value of `look` in the address that opens the query in the viewer. */
export const QUERY = "query";
const picture = byId("query").querySelector("img");
let facts = null;

/** The current query, as an object with a unique `key` and either a `file` or an `id`, or null if there is none. */
export function currentQuery() {
  const file = uploads.get(state.upload);
  return file ? { key: state.upload, file, name: file.name } : state.case ? { key: state.case, id: state.case } : null;
}

/** The route and options for `action`, which is the same for both kinds of query. */
export function asking(query, action, options = {}) {
  if (query.file?.size > info.most_upload_bytes) {
    throw new Error(`The image is larger than this server's limit of ${info.most_upload_bytes / 1e6} MB. Choose a smaller one, or serve with a higher --max-upload-mb.`);
  }
  const route = query.file ? (action === "image" ? "view" : action) : caseRoute(query.id, `/${action}`);
  return (parameters = {}) => [route, parameters, { ...options, file: query.file }];
}

const loadPicture = latest(async (signal, mask) => {
  try {
    const blob = await getBlob(...asking(currentQuery(), "image", { signal })({ mask }));
    URL.revokeObjectURL(picture.src);
    Object.assign(picture, { src: URL.createObjectURL(blob), hidden: false });
  } catch (error) {
    if (!signal.aborted) drawPicture.forget(); // The next search tries again.
    throw error;
  }
});

const loadFacts = latest(async (signal, id) => {
  facts = await getJson(caseRoute(id), {}, { signal });
  byId("query-title").textContent = nameInParts(facts).join("\n");
  byId("query-facts").replaceChildren(
    element("p", { hidden: !("label" in info.filters || labels) }, ...classDots(facts.label), facts.label ? `Labelled ${className(facts.label)}` : "No label"),
    element("p", { className: "hint" }, factsInWords(facts)),
  );
  redraw(byId("query-label"), [labels && labelForm(`query ${id}`, () => [id], { isLabelShown: true })]);
  showBox(!facts.has_many_images);
});

const clear = whenChanged(() => {
  const query = currentQuery();
  [facts, picture.hidden] = [null, true];
  URL.revokeObjectURL(picture.src);
  picture.removeAttribute("src");
  loadPicture.abort();
  loadFacts.abort();
  byId("query-title").textContent = query ? query.name ?? "Query" : "No image";
  const origin = query?.file && "Your upload. The server does not keep it.";
  byId("query-facts").replaceChildren(element("p", { className: "hint" }, query ? origin : "An uploaded image is not kept. Choose it again, or choose a case in the gallery."));
  byId("query-label").replaceChildren();
});
const drawPicture = whenChanged((mask) => loadPicture(mask));
const drawFacts = whenChanged((id) => id && loadFacts(id));

export function showQuery() {
  const query = currentQuery();
  clear(state.case, state.upload);
  byId("query").hidden = byId("query-tools").hidden = !query;
  byId("masks-row").hidden = !info.has_masks;
  byId("masks").checked = Boolean(state.masks);
  showBox(Boolean(query?.file || (facts && !facts.has_many_images)));
  drawFacts(state.case, revision);
  if (query) drawPicture(state.masks && info.has_masks ? true : null, state.case, state.upload);
  else drawPicture.forget();
}

byId("enlarge-query").onclick = () => go({ ...CLOSED, look: QUERY });
byId("masks").onchange = ({ target }) => go({ masks: target.checked ? 1 : null }, { replace: true });
