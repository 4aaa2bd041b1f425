// Requests to the server. The server stores no uploads, so every request about an upload sends the image again.

import { changing } from "./actions.js";
import { reported, whileBusy } from "./notices.js";

export const EDITS_ON_A_PAGE = 20;

/** Build a route's URL. A list becomes a repeated parameter, and null values are left out. */
export function routeTo(route, parameters = {}) {
  const pairs = Object.entries(parameters).flatMap(([key, value]) => [value ?? []].flat().map((item) => [key, item]));
  return `api/${route}${pairs.length ? `?${new URLSearchParams(pairs)}` : ""}`;
}

export const caseRoute = (id, end = "") => `cases/${encodeURIComponent(id)}${end}`;
/** The options of a request that sends `content` as JSON. */
export const asJson = (method, content) => ({ method, body: JSON.stringify(content), headers: { "content-type": "application/json" } });

export async function request(route, parameters, { file, ...options } = {}) {
  if (file) Object.assign(options, { method: "POST", body: file, headers: { ...options.headers, "content-type": "application/octet-stream" } });
  const response = await fetch(routeTo(route, parameters), options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server does not answer. Is “lookalike serve” still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("The server wants its token again. Open the address that it printed, or reload the page.");
  const content = await response.json().catch(() => ({ detail: `The server failed with code ${response.status}.` })), { detail } = content;
  options.signal?.throwIfAborted();
  // The page's controls send only valid values, so an invalid value must have come from the address.
  const message = Array.isArray(detail) ? `The address has a value for “${detail[0].loc[1]}” that cannot be used. Correct it, or go to the gallery.` : detail;
  throw Object.assign(new Error(message), { content });
}

async function read(kind, route, parameters, options) {
  const content = await (await request(route, parameters, options))[kind]();
  options?.signal?.throwIfAborted();
  return content;
}

export const getJson = (...values) => whileBusy(read("json", ...values));
export const getBlob = (...values) => whileBusy(read("blob", ...values));

/** Load the latest `wanted` edits that a route lists. Resolves to its last page, with all of those `edits`. */
export async function latestEdits(route, wanted, signal) {
  const edits = [];
  let page;
  do edits.push(...(page = await getJson(route, { offset: edits.length, limit: EDITS_ON_A_PAGE }, { signal })).edits);
  while (page.edits.length && edits.length < Math.min(wanted, page.total));
  return { ...page, edits };
}

/**
 * Wrap `work` so that each call aborts the previous call, and a late response never replaces a newer one. `work` gets
 * the abort signal as its first argument. Unless the work `isUrgent`, the page counts as settled without it.
 */
export function latest(work, { isUrgent = true } = {}) {
  let controller = null;
  const start = reported((...values) => {
    controller?.abort();
    controller = new AbortController();
    return work(controller.signal, ...values);
  });
  return Object.assign((...values) => (isUrgent ? changing(start(...values)) : start(...values)), { abort: () => controller?.abort() });
}

/**
 * Wrap `work` so that only one call runs at a time, followed by one more if it was called meanwhile. A dragged slider
 * then shows intermediate results. Every call resolves when the last one has ended.
 */
export function coalesced(work) {
  let running = null, isWanted = false;
  const runAll = async () => {
    try {
      while (isWanted) {
        isWanted = false;
        await reported(work)();
      }
    } finally {
      running = null;
    }
  };
  return () => {
    isWanted = true;
    return (running ??= changing(runAll()));
  };
}
