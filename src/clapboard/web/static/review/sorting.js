// The orders of the take list. Each puts the worst take first, and none changes what is exported.

import { $ } from "../dom.js";

// By the value of the sort menu. `getScores` returns numbers that are compared in sequence, with the highest first.
// Its `check` is the take's TakeCheckJson, or undefined if the take has not been checked.
const SORT_ORDERS = {
  findings: {
    getScores: (take, check) => [
      check?.findings.filter(({ severity }) => severity === "error").length ?? -1,
      check?.findings.length ?? -1,
    ],
    formatScore: (check) => check && `${check.findings.length} found`,
  },
  jerk: {
    getScores: (take, check) => [check?.jerk ?? -1],
    formatScore: (check) => check?.jerk != null && `jerk ${Number(check.jerk.toPrecision(3))}`,
  },
  longest: { getScores: (take) => [take.end_s - take.start_s] },
  shortest: { getScores: (take) => [take.start_s - take.end_s] },
};

/** Returns the selected entry of SORT_ORDERS, or undefined for the order of recording. */
export const getSortOrder = () => SORT_ORDERS[$("sort").value];

/** Returns `takes` in the selected order. Equal takes keep theirs. `getCheck` returns a take's TakeCheckJson. */
export function sortTakes(takes, getCheck) {
  const order = getSortOrder();
  if (!order) return takes;
  const scores = new Map(takes.map((take) => [take, order.getScores(take, getCheck(take))]));
  const compareTakes = (a, b) => scores.get(b).map((score, index) => score - scores.get(a)[index]).find(Boolean) ?? 0;
  return takes.toSorted(compareTakes);
}
