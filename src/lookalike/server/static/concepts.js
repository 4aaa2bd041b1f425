// The user's concepts. Each stands in the address as the JSON that the server takes.

import { state } from "./address.js";

export const withConcepts = (all) => ({ concept: all.map((one) => JSON.stringify(one)) });

/** One that was cut short in a copied address is left out. */
export const concepts = () => state.concept.flatMap((text) => {
  try {
    const { name, examples, strength } = JSON.parse(text);
    return [{ name: String(name), examples: examples.map(String), strength: Number(strength) || 0 }];
  } catch {
    return [];
  }
});
