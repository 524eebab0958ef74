// The two panels on step times: a heat map of lateness by rank and step, and bars of time by phase.
// A span is one or more consecutive steps, with the mean times of each member of the group.

import { element, segment } from "./dom.js";
import { duration } from "./format.js";

const PHASES = ["input", "forward", "backward", "optimizer"];
const MAX_ROWS = 64;
const MAX_ROW_LABELS = 16;
const MAX_BARS = 8;
const SLOWEST_SHOWN = 4;
// The lateness, as a fraction of a step, that gets the strongest colour. The scale is fixed so that
// the noise of a healthy job stays pale.
const FULL_HEAT = 0.5;

const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((most, value) => Math.max(most, value), 0);
// The lower median, so that in a job of two ranks the slower rank counts as late.
const median = (values) => Float64Array.from(values).sort()[(values.length - 1) >> 1];
const nothingYet = (title) => [element("h2", title), element("p.muted", "No steps yet.")];

// For each member, how much longer it worked than the median member. A member that reported no
// times, such as a joined rank that is out of data, has zeros and is left out of the median.
function latenessIn(span) {
  const busy = span.input_us.map((_, member) => sum(PHASES.map((p) => span[`${p}_us`][member])));
  const usual = median(busy.filter(Boolean)) ?? 0;
  return busy.map((time) => Math.max(time - usual, 0));
}

function nameSteps({ first_step, steps }) {
  const last = Number(first_step) + Number(steps) - 1;
  return steps > 1 ? `steps ${first_step}-${last}` : `step ${first_step}`;
}

// Returns a column of cells for each span. A cell covers `ranksPerRow` members and shows the latest
// of them, because a mean would hide a single slow rank.
function foldRows(spans, ranksPerRow) {
  return spans.map((span) => {
    const cells = [];
    latenessIn(span).forEach((late, member) => {
      const row = Math.floor(member / ranksPerRow);
      if (!(cells[row]?.late >= late)) cells[row] = { late, member };
    });
    return cells;
  });
}

function paint(spans, columns) {
  const canvas = Object.assign(element("canvas"), { width: spans.length, height: columns[0].length });
  canvas.style.height = `${Math.min(canvas.height * 22, 256)}px`;
  const context = canvas.getContext("2d");
  context.fillStyle = getComputedStyle(document.body).getPropertyValue("--heat");
  columns.forEach((cells, x) =>
    cells.forEach(({ late }, y) => {
      context.globalAlpha = Math.min(late / (FULL_HEAT * spans[x].step_us || 1), 1);
      context.fillRect(x, y, 1, 1);
    }),
  );
  return canvas;
}

function rowLabels(ranks, rows, ranksPerRow) {
  const stride = Math.ceil(rows / MAX_ROW_LABELS);
  const labels = element("div.rows");
  labels.style.gridTemplateRows = `repeat(${rows}, minmax(0, 1fr))`;
  for (let row = 0; row < rows; row += stride) {
    const label = element("span", `rank ${ranks[row * ranksPerRow]}`);
    label.style.gridRow = `${row + 1} / ${Math.min(row + stride, rows) + 1}`;
    label.style.alignSelf = stride === 1 ? "center" : "start";
    labels.append(label);
  }
  return labels;
}

export function drawHeatMap({ ranks, spans }) {
  if (!spans.length) return nothingYet("Lateness");
  const ranksPerRow = Math.ceil(ranks.length / MAX_ROWS);
  const columns = foldRows(spans, ranksPerRow);
  const canvas = paint(spans, columns);
  const reading = element("span.muted", "Point at a cell to read it.");
  reading.id = "reading";
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const x = Math.floor((offsetX / canvas.clientWidth) * canvas.width);
    const cell = columns[x]?.[Math.floor((offsetY / canvas.clientHeight) * canvas.height)];
    if (!cell) return;
    reading.className = "";
    reading.textContent = `rank ${ranks[cell.member]}, ${nameSteps(spans[x])}: ${duration(cell.late)} late`;
  };
  const folded = ranksPerRow > 1 ? ` A row shows the latest of ${ranksPerRow} ranks.` : "";
  return [
    element("h2", "Lateness"),
    element("p.muted", `How much longer a rank worked than the median rank.${folded}`),
    element(
      "div.heat",
      rowLabels(ranks, canvas.height, ranksPerRow),
      canvas,
      element(
        "div.columns",
        element("span", nameSteps(spans[0])),
        element("span", "on time", element("span.ramp"), "half a step late"),
        element("span", nameSteps(spans.at(-1))),
      ),
    ),
    element("p", reading),
  ];
}

function phaseBar({ label, times }, step) {
  const busy = sum(times);
  let start = 0;
  const segments = [...times, step - busy].map((time, index) => {
    const phase = PHASES[index] ?? "wait";
    start += time;
    return segment(phase, (start - time) / step, time / step, `${phase}: ${duration(time)}`);
  });
  return [element("span", label), element("div.track", segments), element("span", duration(busy))];
}

export function drawPhases({ ranks, spans }) {
  if (!spans.length) return nothingYet("Time by phase");
  const steps = sum(spans.map((span) => Number(span.steps)));
  const mean = (timeOf) => sum(spans.map((span) => timeOf(span) * span.steps)) / steps;
  let bars = ranks.map((rank, member) => ({
    label: `rank ${rank}`,
    times: PHASES.map((phase) => mean((span) => span[`${phase}_us`][member])),
  }));
  const step = largest([mean((span) => span.step_us), ...bars.map(({ times }) => sum(times)), 1]);
  const folded = bars.length > MAX_BARS;
  if (folded) {
    bars.sort((a, b) => sum(b.times) - sum(a.times));
    bars = [...bars.slice(0, SLOWEST_SHOWN), { ...bars[bars.length >> 1], label: "median" }];
  }
  const subject = folded ? "The slowest ranks' work" : "Each rank's work";
  return [
    element("h2", "Time by phase"),
    element("p.muted", `${subject} in the mean step, which takes ${duration(step)}.`),
    element("div.bars", bars.map((bar) => phaseBar(bar, step))),
    element("p", [...PHASES, "wait"].map((phase) => [element("span.key", element(`span.${phase}`), phase), " "])),
  ];
}
