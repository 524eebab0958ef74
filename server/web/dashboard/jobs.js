// The page that lists live and ended jobs.

import { element, section, table } from "./dom.js";
import { date, duration, waitShare, word } from "./format.js";

export function stateOf(job) {
  const state = word(job.state, "JOB_STATE_");
  return element(`span.${state}`, state);
}

export const titleOf = (job) => job.name + (job.generation ? ` (generation ${job.generation})` : "");

export const ageOf = (job) => duration(1000 * (job.last_seen_unix_ms - job.started_unix_ms));

function rowOf(job) {
  const link = element("a", titleOf(job));
  link.href = `#${new URLSearchParams({ job: job.id })}`;
  return [
    element("td.long", link),
    stateOf(job),
    job.world_size,
    date(job.started_unix_ms),
    ageOf(job),
    job.steps,
    job.step_us ? duration(job.step_us) : "",
    job.step_us ? waitShare(job) : "",
    element("td.long", job.headline),
  ];
}

const HEADINGS = ["Job", "State", "Ranks", "Started", "Ran", "Steps", "Step", "Waiting", "Last problem"];

export function showJobs(jobs) {
  document.title = "gradsync";
  for (const [id, title, live] of [["live", "Live jobs", true], ["ended", "Ended jobs", false]]) {
    section(id, jobs.filter((job) => job.live === live).reverse(), (listed) => [
      element("h2", title),
      listed.length ? table(HEADINGS, listed.map(rowOf)) : element("p.muted", "None."),
    ]);
  }
}
