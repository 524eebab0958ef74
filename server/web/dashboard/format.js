// Formats numbers and names for display. Protobuf's JSON gives 64-bit numbers as strings, so a
// number here may be a string.

export function duration(microseconds) {
  const ms = microseconds / 1000;
  if (ms < 1000) return `${ms.toFixed(ms < 1 && ms > 0 ? 2 : ms < 10 && ms > 0 ? 1 : 0)} ms`;
  if (ms < 120e3) return `${(ms / 1e3).toFixed(1)} s`;
  return ms < 7200e3 ? `${Math.round(ms / 60e3)} min` : `${(ms / 3600e3).toFixed(1)} h`;
}

export function bytes(count) {
  const units = ["bytes", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), units.length - 1);
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

export const count = (number, noun) => `${number} ${noun}${Number(number) === 1 ? "" : "s"}`;

export const date = (unixMs) => new Date(Number(unixMs)).toLocaleString();

// Turns an enum's name into a word: "FINDING_KIND_RANK_DIED" with the prefix "FINDING_KIND_"
// becomes "rank-died".
export const word = (value, prefix) =>
  String(value).replace(prefix, "").toLowerCase().replaceAll("_", "-");

export const waitShare = (job) => `${Math.floor(100 * Math.min(job.wait_us / job.step_us, 1))}%`;

// Names ranks compactly, as in "ranks 0-40, 42". `ranks` must be in ascending order.
export function nameRanks(ranks) {
  const maxRuns = 12;
  const runs = [];
  for (const rank of ranks) {
    if (runs.at(-1)?.last === rank - 1) runs.at(-1).last = rank;
    else runs.push({ first: rank, last: rank });
  }
  const listed = runs
    .slice(0, maxRuns)
    .map(({ first, last }) => (first === last ? first : `${first}-${last}`));
  const more = runs.length > maxRuns ? `, ... (${ranks.length} in all)` : "";
  return `rank${ranks.length === 1 ? "" : "s"} ${listed.join(", ")}${more}`;
}

// Returns a Map from each key to the items that have it, in the order in which the keys first
// appear.
export function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}
