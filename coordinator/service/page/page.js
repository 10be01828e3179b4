// Polls the coordinator, and draws the view that the address asks for. That is all the jobs, or
// with #JOB?metric=NAME&versus=OTHER one of them.
import { drawCluster } from "./cluster.js";
import { byId, counted } from "./elements.js";
import { drawJob } from "./job.js";

const PERIOD_MS = 1000;
let refreshes = 0;
let timer;

async function get(path) {
  // fetch refuses an address with a name and a password, which the page's own may have.
  const response = await fetch(new URL(path, location.origin + location.pathname), { signal: AbortSignal.timeout(10000) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function readAddress() {
  const [job, ...query] = location.hash.slice(1).split("?");
  return { job, choices: new URLSearchParams(query.join("?")) };
}

async function refresh() {
  const own = ++refreshes;
  clearTimeout(timer);
  try {
    const { job, choices } = readAddress();
    const wanted = job ? [decodeURIComponent(job), choices.get("versus")].filter(Boolean) : [];
    const [cluster, ...details] = await Promise.all(["api/cluster", ...wanted.map((id) => `api/jobs/${encodeURIComponent(id)}`)].map(get));
    if (own !== refreshes) return;
    byId("summary").textContent = `${counted(cluster.job_count, "job")}, ${counted(cluster.workers.length, "worker")}, version ${cluster.version}`;
    byId("cluster-view").hidden = Boolean(job);
    byId("job-view").hidden = !job;
    document.title = job ? `${details[0].status.id} - Regatta` : "Regatta";
    if (job) drawJob(details, choices.get("metric"), cluster.jobs);
    else drawCluster(cluster);
    byId("trouble").hidden = true;
  } catch (error) {
    if (own !== refreshes) return;
    byId("trouble").textContent = `What is shown may be out of date: ${error.message}`;
    byId("trouble").hidden = false;
  }
  timer = setTimeout(refresh, PERIOD_MS);
}

for (const id of ["metric", "versus"]) {
  byId(id).addEventListener("change", ({ target }) => {
    const { job, choices } = readAddress();
    if (target.value) choices.set(id, target.value);
    else choices.delete(id);
    location.hash = choices.size ? `${job}?${choices}` : job;
  });
}

addEventListener("hashchange", refresh);
refresh();
