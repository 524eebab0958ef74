// The Buckets panel: when each bucket became ready in the last step, from the earliest rank to the
// latest.

import { element, segment } from "./dom.js";
import { bytes, count, duration, word } from "./format.js";

function drawBucket({ launch, bytes: size, parameters, ready }, index, end) {
  const label = element("span", `${index}: ${word(launch, "LAUNCH_")}, ${bytes(size)}`);
  label.title = `${count(parameters.length, "parameter")}, from ${parameters[0]}`;
  if (!ready) return [label, element("div.track"), element("span.muted", "not timed")];
  const { earliest_us, mean_us, latest_us, latest_rank } = ready;
  const track = element(
    "div.track",
    segment("spread", earliest_us / end, (latest_us - earliest_us) / end),
    segment("mean", mean_us / end, null, `mean: ${duration(mean_us)}`),
  );
  return [label, track, element("span", `${duration(latest_us)}, rank ${latest_rank}`)];
}

function drawParameterSet({ name, group, buckets, framework }) {
  if (framework) return [element("h3", name), element("p.muted", `No buckets: it runs under ${framework}.`)];
  const end = 1.02 * buckets.reduce((most, { ready }) => Math.max(most, ready?.latest_us ?? 0), 1);
  return [
    element("h3", name, element("span.muted", ` in group ${group}`)),
    element("div.bars", buckets.map((bucket, index) => drawBucket(bucket, index, end))),
  ];
}

export function drawBuckets(sets) {
  const help = "When each was ready in the last backward, from the first rank to the last.";
  return [
    element("h2", "Buckets"),
    element("p.muted", sets.length ? help : "No model yet."),
    element("div.scroll", sets.map(drawParameterSet)),
  ];
}
