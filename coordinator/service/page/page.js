// Polls the coordinator and draws what it says. Text only ever becomes text nodes, never markup.
"use strict";

const PERIOD_MS = 1000;
const SVG_TAGS = new Set(["svg", "rect", "line", "polyline", "circle", "text", "title"]);
// The timeline's colours, each with the phases that it stands for. The rest are "preparing".
const TONES = {
  training: ["training"],
  evaluating: ["evaluating"],
  sending: ["sending", "fetching", "syncing", "healing"],
  preparing: [],
  idle: ["idle", "joining"],
  failed: ["failed"],
};

function make(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(2).filter((child) => child || child === 0));
  return node;
}

// What has not changed is left alone, so that it stays selected and focused.
function fill(id, title, ...children) {
  const fresh = make("section", {}, title && [make("h2", {}, title), ...children]);
  const section = document.getElementById(id);
  if (section.innerHTML !== fresh.innerHTML) section.replaceChildren(...fresh.childNodes);
}

const key = (tone, text = tone) => make("span", { class: `key ${tone}` }, text);
const note = (text) => make("p", { class: "faint" }, text);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const number = (value) => (value == null ? "" : String(+value.toPrecision(4)));
const percent = (value) => `${+(100 * value).toFixed(1)}%`;
const clock = (time) => new Date(time).toLocaleTimeString([], { hour12: false });
const label = (x, y, anchor, text) => make("text", { x, y, "text-anchor": anchor }, String(text));

function duration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

function table(names, rows) {
  const row = (tag, cells) => make("tr", {}, cells.map((cell) => make(tag, {}, cell)));
  return make("table", {}, row("th", names), rows.map((cells) => row("td", cells)));
}

const figures = (named = {}) => Object.entries(named).map(([name, value]) => `${name} ${number(value) || "NaN"}`).join(", ");

function score(result) {
  if (!result) return "";
  if (result.perplexity != null) return `perplexity ${number(result.perplexity)}`;
  if (result.accuracy != null) return percent(result.accuracy);
  return figures(result.metrics) || `loss ${number(result.loss)}`;
}

const obstacle = (job) => (job.waiting_for ? `Waiting for ${job.waiting_for}` : job.reason);

function drawCluster(cluster, chosen) {
  const { jobs, workers } = cluster;
  document.getElementById("summary").textContent =
    `${counted(cluster.job_count, "job")}, ${counted(workers.length, "worker")}, version ${cluster.version}`;
  const jobRow = (job) => [
    make("a", { href: `#${job.id}`, "aria-current": job.id === chosen }, job.id),
    key(job.state), `${job.round} of ${job.total_rounds}`, score(job.eval), obstacle(job),
  ];
  fill("jobs", "Jobs",
    jobs.length ? table(["job", "state", "round", "score", "note"], jobs.map(jobRow))
      : note("None yet. Queue one with: coordinator submit JOB.json"),
    jobs.length < cluster.job_count && note(`The first ${jobs.length}. coordinator list has all.`));
  const workerRow = (worker) => [worker.id, key(worker.state), worker.job_id, worker.phase, worker.device?.name];
  fill("workers", "Workers",
    workers.length ? table(["worker", "state", "job", "phase", "device"], workers.map(workerRow))
      : note("None is connected. Start one with: worker --coordinator HOST:PORT"));
}

// A series is [tone, name, field of a point].
function drawCurves(id, title, points, series, format) {
  const lines = series
    .map(([tone, name, field]) => [tone, name, points.filter((p) => p[field] != null).map((p) => [p.round, p[field]])])
    .filter(([, , pairs]) => pairs.length);
  if (!lines.length) return fill(id, "");
  const values = lines.flatMap(([, , pairs]) => pairs.map(([, value]) => value));
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const last = Math.max(...points.map((point) => point.round), 1);
  const x = (round) => 56 + (470 * round) / last;
  const y = (value) => (high > low ? 130 - (120 * (value - low)) / (high - low) : 70);
  const levels = [...new Set([low, (low + high) / 2, high])];
  fill(id, title,
    make("svg", { viewBox: "0 0 540 152", role: "img", "aria-label": `${title} by round` },
      levels.map((level) => [
        make("line", { class: "grid", x1: x(0), x2: x(last), y1: y(level), y2: y(level) }),
        label(50, y(level) + 4, "end", format(level)),
      ]),
      label(x(0), 148, "start", "0"), label(x(last), 148, "end", `round ${last}`),
      lines.map(([tone, , pairs]) => [
        make("polyline", { class: tone, points: pairs.map(([round, value]) => `${x(round)},${y(value)}`).join(" ") }),
        make("circle", { class: tone, r: 3, cx: x(pairs.at(-1)[0]), cy: y(pairs.at(-1)[1]) }),
      ])),
    lines.map(([tone, name, pairs]) => key(tone, `${name} ${format(pairs.at(-1)[1])}`)));
}

// A span is [phase, begin, end], in seconds ago.
function drawTimeline(lanes) {
  const entries = Object.entries(lanes);
  if (!entries.length) return fill("timeline", "");
  const oldest = Math.max(...entries.map(([, spans]) => spans[0][1]));
  const newest = Math.min(...entries.map(([, spans]) => spans.at(-1)[2]));
  const x = (ago) => 150 + (970 * (oldest - ago)) / Math.max(oldest - newest, 1e-3);
  const toneOf = (phase) => Object.keys(TONES).find((tone) => TONES[tone].includes(phase)) ?? "preparing";
  const bottom = 22 * entries.length + 12;
  fill("timeline", "Timeline",
    make("svg", { viewBox: `0 0 1120 ${bottom + 4}`, role: "img", "aria-label": "What each worker did" },
      entries.map(([worker, spans], row) => [
        label(142, 22 * row + 13, "end", worker.length > 21 ? `…${worker.slice(-20)}` : worker),
        spans.map(([phase, begin, end]) =>
          make("rect", { class: toneOf(phase), x: x(begin), y: 22 * row, width: x(end) - x(begin) + 0.5, height: 17 },
            make("title", {}, `${worker}: ${phase} for ${(begin - end).toFixed(1)} s`))),
      ].flat()),
      label(150, bottom, "start", `${duration(oldest)} ago`),
      label(1120, bottom, "end", newest < 2 ? "now" : `${duration(newest)} ago`)),
    Object.keys(TONES).map((tone) => key(tone)));
}

function drawTrust(matrix) {
  if (!matrix.length) return fill("trust", "");
  const size = matrix.length;
  const [width, height] = [360 / size, 150 / size];
  const legible = size <= 10;
  const cell = (weight, i, j) => [
    make("rect", { class: "weight", x: 70 + j * width, y: 18 + i * height, width, height, "fill-opacity": 0.04 + 0.8 * weight },
      make("title", {}, `client ${i} takes ${weight.toFixed(3)} from client ${j}`)),
    legible && make("text", { class: "cell", x: 70 + (j + 0.5) * width, y: 22 + (i + 0.5) * height, "text-anchor": "middle" }, weight.toFixed(2)),
  ];
  fill("trust", "Trust",
    make("svg", { viewBox: "0 0 440 170", role: "img", "aria-label": "The trust matrix" },
      matrix.map((row, i) => [
        legible && label(64, 22 + (i + 0.5) * height, "end", `client ${i}`),
        legible && label(70 + (i + 0.5) * width, 12, "middle", i),
        ...row.flatMap((weight, j) => cell(weight, i, j)),
      ])),
    note("A row is what that client took from each client in the last round."));
}

function drawJob({ status, strategy, rounds, events, timeline }) {
  const spent = Object.entries(status.phase_seconds).filter(([, seconds]) => seconds >= 0.5).sort((a, b) => b[1] - a[1]);
  fill("job", status.name === status.id ? status.id : `${status.name} (${status.id})`,
    obstacle(status) && make("p", { class: "notice" }, obstacle(status)),
    make("p", {}, key(status.state),
      `${strategy}, round ${status.round} of ${status.total_rounds}, checkpoint ${status.checkpoint_round}, `,
      `${status.samples.toLocaleString()} samples`,
      status.last_commit_time && `, last commit at ${clock(status.last_commit_time)}`),
    figures(status.train_metrics) && make("p", {}, `Training: ${figures(status.train_metrics)}`),
    figures(status.eval?.metrics) && make("p", {}, `Evaluation of round ${status.eval.round}: ${figures(status.eval.metrics)}`),
    spent.length > 0 && note(`Time: ${spent.map(([phase, seconds]) => `${phase} ${duration(seconds)}`).join(", ")}`),
    status.advice && note(status.advice));

  // A mesh's rounds are stored only with its checkpoints, so what has been seen since is kept here.
  const stored = rounds.at(-1)?.round ?? 0;
  if (live.id !== status.id) live = { id: status.id, points: [] };
  live.points = live.points.filter((point) => point.round > stored && point.round < status.round).slice(-600);
  if (status.round > stored) live.points.push({ round: status.round, train_loss: status.train_loss });
  const latest = status.eval ? [{ round: status.eval.round, eval_loss: status.eval.loss, accuracy: status.eval.accuracy }] : [];
  const points = [...rounds, ...live.points, ...latest].sort((a, b) => a.round - b.round);
  drawCurves("loss", "Loss", points, [["training", "training", "train_loss"], ["test", "test", "eval_loss"]], number);
  drawCurves("accuracy", "Accuracy", points, [["test", "test", "accuracy"]], percent);
  drawTimeline(timeline);
  drawTrust(status.trust);

  const { quorum } = status;
  const taskRow = (worker) => [worker.id, worker.phase, Math.round(worker.samples_per_second).toLocaleString(), duration(worker.idle_seconds), worker.last_error];
  fill("quorum", "Quorum",
    quorum?.reason ? make("p", {}, quorum.formed ? key("succeeded", "formed") : key("failed", "not formed"), quorum.reason)
      : note(status.state === "running" ? "No worker has claimed this job." : "There is none, as the job is not running."),
    status.workers.length > 0 && table(["worker", "phase", "samples/s", "idle", "last error"], status.workers.map(taskRow)));
  fill("events", "Latest events",
    table(["time", "round", "event", "worker", ""], events.map((e) => [clock(e.time), e.round, e.kind, e.worker, e.text])));
}

async function get(path) {
  // fetch refuses an address with a name and a password, which the page's own may have.
  const response = await fetch(new URL(path, location.origin + location.pathname), { signal: AbortSignal.timeout(10000) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

let live = {};
let refreshes = 0;
let timer;

async function refresh() {
  const own = ++refreshes;
  const trouble = document.getElementById("trouble");
  clearTimeout(timer);
  try {
    const cluster = await get("api/cluster");
    const chosen = location.hash.slice(1) || cluster.jobs[0]?.id;
    if (own !== refreshes) return;
    drawCluster(cluster, chosen);
    const details = chosen && (await get(`api/jobs/${encodeURIComponent(chosen)}`));
    if (own !== refreshes) return;
    if (details) drawJob(details);
    else for (const id of ["job", "loss", "accuracy", "timeline", "quorum", "trust", "events"]) fill(id, "");
    trouble.hidden = true;
  } catch (error) {
    if (own !== refreshes) return;
    trouble.textContent = `What is shown may be out of date: ${error.message}`;
    trouble.hidden = false;
  }
  timer = setTimeout(refresh, PERIOD_MS);
}

addEventListener("hashchange", refresh);
refresh();
