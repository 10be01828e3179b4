// The view of all the jobs and workers.
import { byId, date, duration, figures, fill, jobLink, key, note, number, obstacle, pace, percent, replace, roundOf, table } from "./elements.js";

const ROWS_AT_ONCE = 50;
let rowsShown = ROWS_AT_ONCE;
let latest;

function score(result) {
  if (!result) return "";
  if (result.judged_by) return `${result.judged_by} ${number(result.metrics?.[result.judged_by])}`;
  if (result.perplexity != null) return `perplexity ${number(result.perplexity)}`;
  if (result.accuracy != null) return percent(result.accuracy);
  return figures(result.metrics) || `loss ${number(result.loss)}`;
}

const jobRow = (job) => [
  jobLink(job.id), job.owner,
  key(job.state, job.queue_position ? `queued #${job.queue_position}` : job.state),
  roundOf(job), score(job.best_eval ?? job.eval), date(job.submit_time), job.start_time && duration(job.run_seconds ?? 0),
  obstacle(job) || (job.stopped_early ? "Stopped early" : pace(job)),
];

function drawJobs() {
  if (!latest) return;
  const [text, state] = [byId("find").value.trim().toLowerCase(), byId("state").value];
  const matches = (job) => [job.id, job.name, job.owner].some((field) => field?.toLowerCase().includes(text));
  const found = latest.jobs.filter((job) => matches(job) && (!state || job.state === state));
  const names = ["job", "owner", "state", "round", "best", "submitted", "ran for", "note"];
  const none = latest.jobs.length ? "No job fits that." : "None yet. Queue one with: coordinator submit JOB.json";
  replace("jobs",
    found.length ? table(names, found.slice(0, rowsShown).map(jobRow), ["owner", "submitted", "ran for", "note"]) : note(none),
    found.length > rowsShown && note(`${rowsShown} of ${found.length} are shown.`),
    latest.jobs.length < latest.job_count && note(`The page has the first ${latest.jobs.length} jobs. coordinator list has all.`));
  byId("more").hidden = found.length <= rowsShown;
}

export function drawCluster(cluster) {
  latest = cluster;
  drawJobs();
  const row = (worker) => [worker.id, key(worker.state), worker.job_id && jobLink(worker.job_id), worker.phase, worker.device?.name];
  fill("workers", "Workers",
    cluster.workers.length ? table(["worker", "state", "job", "phase", "device"], cluster.workers.map(row), ["phase", "device"])
      : note("None is connected. Start one with: worker --coordinator HOST:PORT"));
}

for (const id of ["find", "state"]) byId(id).addEventListener("input", drawJobs);
byId("more").addEventListener("click", () => {
  rowsShown *= 4;
  drawJobs();
});
