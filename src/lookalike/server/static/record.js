// What a saved picture, table or printout says about a search.
//
// Each function takes a finished search, as search.js records it. None reads the address or a control, which may
// already have moved on.

import { answerInWords } from "./answer.js";

export const UNFAMILIAR = "This image is unlike those that the gallery or the model knows, so the matches may mean little.";
export const SCALE = "Similarity runs from −1 to 1, and is not a probability.";

export const isUnfamiliar = (found) => Boolean(found?.unfamiliar || found?.answer?.unfamiliar);
export const predictionInWords = ({ found }) => answerInWords(found.answer);
export const warningsOf = ({ found }) => [isUnfamiliar(found) && UNFAMILIAR, ...found.notes, ...(found.answer?.notes ?? [])].filter(Boolean);
export const filtersOf = ({ filters }) => filters.join("; ") || "none";

/** Everything that shaped the search's results or limits their meaning, as sentences. */
export const circumstances = (search) => [search.summary, `Filters: ${filtersOf(search)}.`, predictionInWords(search), ...warningsOf(search)];
