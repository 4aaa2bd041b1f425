// The user's concepts, each of which is a slider made from a few example cases.
//
// The address holds the concepts of one search, as the JSON that the server takes. The tab also remembers every concept
// that was made in it, so that going back to an older address turns a concept off and does not lose it.

import { state } from "./address.js";

const KEY = "concepts";

export const withConcepts = (all) => ({ concept: all.map((one) => JSON.stringify(one)) });

/** Parse a concept, or skip it if it was cut short when the address was copied. */
function parsed(text) {
  try {
    const { name, examples, strength } = JSON.parse(text);
    return [{ name: String(name), examples: examples.map(String), strength: Number(strength) || 0 }];
  } catch {
    return [];
  }
}

const remembered = () => JSON.parse(sessionStorage.getItem(KEY) ?? "[]");
const remember = (all) => sessionStorage.setItem(KEY, JSON.stringify(all.map((one) => ({ ...one, strength: 0 }))));

export function concepts() {
  const all = [...new Map([...remembered(), ...state.concept.flatMap(parsed)].map((one) => [one.name, one])).values()];
  remember(all); // The address may be a link from another tab.
  return all;
}

/** Replace all concepts. Returns the changes to the address. */
export function keptConcepts(all) {
  remember(all);
  return withConcepts(all.filter(({ strength }) => strength));
}
