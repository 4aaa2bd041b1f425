// How far the gallery of a folder has filled.

import { request } from "./api.js";
import { byId } from "./dom.js";
import { showError } from "./notices.js";

const MILLISECONDS_BETWEEN_LOOKS = 1000;

/** Resolves once the gallery is complete, to whether it was still filling at first. */
export async function watchProgress() {
  const line = byId("filling");
  for (let wasFilling = false; ; wasFilling = true) {
    const { indexed, total, is_filling, has_failed } = await (await request("progress")).json();
    line.hidden = !is_filling;
    if (has_failed) showError("The gallery is incomplete. The server's terminal says why.");
    if (!is_filling) return wasFilling;
    if (indexed) Object.assign(line.querySelector("progress"), { max: total, value: indexed });
    line.querySelector("span").textContent = indexed
      ? `${indexed.toLocaleString("en")} of ${total.toLocaleString("en")} images are indexed. A search finds those that are in.`
      : "Reading the first images…";
    await new Promise((resolve) => setTimeout(resolve, MILLISECONDS_BETWEEN_LOOKS));
  }
}
