// The dashboard's entry point. It polls the coordinator and shows the page that the URL's fragment
// selects: one job for "#job=ID", or else the list of jobs.

import { showJob } from "./job.js";
import { showJobs } from "./jobs.js";

const REFRESH_MS = 2000;
const TIMEOUT_MS = 10000;

let latestRequest = 0;
let timer;
let shownJob;

async function get(path) {
  // Build the URL from the origin. The page's own URL may contain a password, and fetch() refuses
  // URLs that do.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => {
    throw new Error("The coordinator does not answer. What is shown may be out of date.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function refresh() {
  clearTimeout(timer);
  const request = ++latestRequest;
  const view = new URLSearchParams(location.hash.slice(1));
  const job = view.get("job");
  if (job !== shownJob) document.querySelector("main").replaceChildren();
  shownJob = job;
  let problem;
  try {
    const answer = await get(job ? `api/job?${view}` : "api/jobs");
    if (request !== latestRequest) return;
    if (job) showJob(answer, view);
    else showJobs(answer.jobs);
    problem = answer.history_problem;
  } catch (error) {
    if (request !== latestRequest) return;
    problem = error.message;
  }
  document.getElementById("problem").textContent = problem ?? "";
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", refresh);
refresh();
