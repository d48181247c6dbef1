// How times, amounts, states and workloads are written.

const TIMESTAMP = /\b(\d{4}-\d\d-\d\d)T(\d\d:\d\d:\d\d)\.\d{3}Z/g;
const TONES = {
  good: ["fine", "healthy", "ok", "active", "active_defer", "repaired"],
  warn: ["degraded", "warning", "throttled", "blocked", "reboot_requested"],
  held: ["held", "cordoned", "paused"],
  unsure: ["unknown", "stale", "starting", "silent", "no_worker", "pending", "unreadable"],
  // A port that is down may be unused; one that matters is a reason of the node.
  plain: [
    "no_hardware", "down", "init", "armed", "removed", "replaced", "rebooted", "driver_changed",
    "resumed", "cleared", "uncordoned", "open", "power_limit_changed",
  ],
};

// Ages are counted on the daemon's clock, which stamped the times. The browser's may be wrong.
const clock = {
  offset: 0,
  // The events that tell of a time in which the daemon was down.
  gaps: [],
  now: () => Date.now() + clock.offset,
};

const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "bad";
const spaced = (code) => code.replaceAll("_", " ");
const badge = (state, tone = toneOf(state)) => h("span.state", { tone }, spaced(state));
const listed = (...parts) => parts.filter(Boolean).join(" · ");
const counted = (count, noun, plural = `${noun}s`) => `${count} ${count === 1 ? noun : plural}`;
const distinct = (values) => [...new Set(values)];
const earliest = (times) => times.filter(Boolean).sort()[0];
const sentence = (text) => (/[.!?]$/.test(text) ? text : `${text}.`);

const withPlainTimes = (text) => text.replace(TIMESTAMP, "$1 $2 UTC");
const utc = (time) => withPlainTimes(new Date(time).toISOString());
const moment = (time) => h("time", { datetime: time }, withPlainTimes(time));

const age = (time) => lengthOf(clock.now() - new Date(time));

function lengthOf(milliseconds) {
  const minutes = Math.floor(milliseconds / 60_000);
  const hours = Math.floor(minutes / 60);
  if (minutes < 1) return "<1 min";
  if (hours < 1) return `${minutes} min`;
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} days`;
}

const gib = (bytes) => (bytes / 2 ** 30).toFixed(1);
const size = (bytes) => (bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${gib(bytes)} GiB`);

function jobName({ kind, id, namespace, pod }) {
  if (pod) return `pod ${namespace}/${pod}`;
  return id ? `${kind === "slurm" ? "Slurm job" : kind} ${id}` : "";
}

function workloadName(workload) {
  const job = jobName(workload), { user } = workload;
  if (job) return user ? `${job} (${user})` : job;
  return user ? `processes of ${user}` : "processes of an unknown user";
}

const jobOf = (process) => jobName({ ...process, kind: process.workload_kind, id: process.workload });
