// The page of one job: its summary, findings and ranks, and the panels that other modules draw.

import { drawBuckets } from "./buckets.js";
import { element, section, table } from "./dom.js";
import { count, date, duration, groupBy, nameRanks, waitShare, word } from "./format.js";
import { ageOf, stateOf, titleOf } from "./jobs.js";
import { drawMissing } from "./missing.js";
import { drawHeatMap, drawPhases } from "./steps.js";

function drawSummary({ job, gaps }) {
  const pace = job.step_us ? ` of ${duration(job.step_us)}, ${waitShare(job)} of it waiting` : "";
  const facts = [
    count(job.world_size, "rank"),
    count(job.steps, "step") + pace,
    ...(job.resumed_step === undefined
      ? []
      : [`resumed from step ${job.resumed_step}, ${duration(job.lost_ms * 1000)} lost`]),
    `started ${date(job.started_unix_ms)}`,
    `ran ${ageOf(job)}`,
    `id ${job.id}`,
  ];
  const missed = gaps.map((gap) => `${count(gap.steps, "step")} from step ${gap.first_step}`);
  return [
    element("h1", titleOf(job)),
    element("p", stateOf(job), ` · ${facts.join(" · ")}`),
    missed.length > 0 && element("p.muted", `Gaps in the record: ${missed.join(", ")}`),
  ];
}

const SEVERITIES = { SEVERITY_STOP: "error", SEVERITY_WARNING: "warning", SEVERITY_NOTE: "note" };

function drawEvidence({ ranks, observation }, culprits) {
  const process = ranks.length === 1 && culprits.find(({ rank, host }) => rank === ranks[0] && host);
  const where = process ? ` (${process.host}, pid ${process.pid})` : "";
  return element("pre", ranks.length ? `${nameRanks(ranks)}${where}: ` : "", observation.replaceAll("\n", "\n  "));
}

function drawFinding(finding) {
  const severity = SEVERITIES[finding.severity];
  const repeats = finding.count > 1 ? `, ${finding.count} times` : "";
  return element(
    `div.finding.${severity}`,
    element(
      "p",
      element(`b.${severity}`, `${severity}: ${word(finding.kind, "FINDING_KIND_")} `),
      element("span.muted", date(finding.unix_ms) + repeats),
    ),
    element("p", finding.summary),
    finding.evidence.map((evidence) => drawEvidence(evidence, finding.culprits)),
    element("p", finding.advice),
  );
}

function drawFindings(findings) {
  const order = Object.keys(SEVERITIES);
  const worstFirst = [...findings]
    .reverse()
    .sort((a, b) => order.indexOf(a.severity) - order.indexOf(b.severity));
  return [
    element("h2", "Findings"),
    findings.length ? element("div.scroll", worstFirst.map(drawFinding)) : element("p.muted", "None."),
  ];
}

function drawRanks(ranks) {
  const rows = [...groupBy(ranks, (rank) => `${rank.state} ${rank.activity}`).values()]
    .sort((a, b) => a.length - b.length)
    .map((alike) => {
      const { process, state, activity } = alike[0];
      const where = alike.length === 1 && process.host ? ` (${process.host})` : "";
      return [
        element("td.long", nameRanks(alike.map((rank) => rank.process.rank)) + where),
        word(state, "RANK_STATE_"),
        element("td.long", activity),
      ];
    });
  return [element("h2", "Ranks"), element("div.scroll", table(["Ranks", "State", "Doing"], rows))];
}

// Creates a menu that stores its choice under `key` in the URL's fragment, which makes main.js
// refresh the page. `choices` holds pairs of value and label.
function menu(key, choices, chosen) {
  const select = element("select");
  select.ariaLabel = select.name = key;
  for (const [value, label] of choices) select.add(new Option(label, value, false, value === chosen));
  select.onchange = () => {
    const view = new URLSearchParams(location.hash.slice(1));
    view.set(key, select.value);
    location.hash = view;
  };
  return select;
}

function drawMenus({ groups, group, steps }) {
  return [
    "Show ",
    menu("steps", [["recent", "the last steps"], ["overview", "the whole job"]], steps),
    groups.length > 1 && menu("group", groups.map((name, i) => [`${i}`, `group ${name}`]), group),
  ];
}

export function showJob({ job, timelines }, view) {
  document.title = `${titleOf(job.summary)} · gradsync`;
  const group = view.get("group") ?? "0";
  const steps = view.get("steps") === "overview" ? "overview" : "recent";
  const shown = { ranks: timelines[group]?.ranks ?? [], spans: timelines[group]?.[steps] ?? [] };
  section("summary", { job: job.summary, gaps: job.gaps }, drawSummary);
  section("findings", job.findings, drawFindings);
  section("menus", { groups: timelines.map((each) => each.group), group, steps }, drawMenus);
  section("lateness", shown, drawHeatMap);
  section("phases", shown, drawPhases);
  section("buckets", job.sets, drawBuckets);
  section("missing", job.sets, drawMissing);
  section("ranks", job.ranks, drawRanks);
}
