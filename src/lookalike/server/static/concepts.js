// The user's concepts. Each concept is stored in the address, as the JSON that the server takes.

import { state } from "./address.js";

export const withConcepts = (all) => ({ concept: all.map((one) => JSON.stringify(one)) });

/** Parse the concepts in the address, skipping any concept that was cut short when the address was copied. */
export const concepts = () => state.concept.flatMap((text) => {
  try {
    const { name, examples, strength } = JSON.parse(text);
    return [{ name: String(name), examples: examples.map(String), strength: Number(strength) || 0 }];
  } catch {
    return [];
  }
});
