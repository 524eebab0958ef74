// The "Missing gradients" panel: the parameters that lacked a gradient, grouped by module.

import { element, table } from "./dom.js";
import { groupBy, nameRanks } from "./format.js";

const MAX_MODULES = 40;

// Groups parameters by module, at the deepest level of nesting that gives at most MAX_MODULES
// groups, or else at the top level.
function byModule(missing) {
  const pathOf = ({ parameter }) => parameter.split(".").slice(0, -1);
  for (let depth = missing.reduce((most, m) => Math.max(most, pathOf(m).length), 1); ; --depth) {
    const modules = groupBy(missing, (m) => pathOf(m).slice(0, depth).join(".") || m.parameter);
    if (modules.size <= MAX_MODULES || depth === 1) return modules;
  }
}

function rowOf(module, missing, steps) {
  const ranks = [...new Set(missing.flatMap((each) => each.ranks))].sort((a, b) => a - b);
  const mostSteps = missing.reduce((most, each) => Math.max(most, each.steps), 0);
  return [
    element("td.long", module),
    missing.length,
    missing.every((each) => each.never_used) ? "never used" : `${mostSteps} of ${steps}`,
    element("td.long", nameRanks(ranks)),
  ];
}

function drawParameterSet({ name, steps, missing_gradients }) {
  const rows = [...byModule(missing_gradients)].map(([module, all]) => rowOf(module, all, steps));
  return [element("h3", name), table(["Module", "Parameters", "Steps", "Missing on"], rows)];
}

export function drawMissing(sets) {
  const lacking = sets.filter((set) => set.missing_gradients.length);
  return [
    element("h2", "Missing gradients"),
    lacking.length ? element("div.scroll", lacking.map(drawParameterSet)) : element("p.muted", "None."),
  ];
}
