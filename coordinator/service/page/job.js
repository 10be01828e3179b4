// The view of one job, perhaps beside another.
import { drawCurves, drawTimeline, drawTrust } from "./charts.js";
import { byId, clock, counted, date, duration, figures, fill, jobLink, key, make, note, number, obstacle, pace, percent, rate, replace, roundOf, table } from "./elements.js";

const SIDES = [["train", "training"], ["test", "test"]];
// By job: a mesh's rounds are stored only with its checkpoints, so those seen since are kept here.
const unstored = new Map();

// The points of a job's curves. Each has a `round`, and figures by name under `train` and `test`.
function pointsOf({ status, rounds }) {
  const stored = rounds.at(-1)?.round ?? 0;
  const isNew = (round) => round > stored && round <= status.round;
  const seen = new Map([...(unstored.get(status.id) ?? [])].filter(([round]) => isNew(round)).slice(-600));
  const add = (round, part) => isNew(round) && seen.set(round, { ...seen.get(round), round, ...part });
  add(status.round, { train: { loss: status.train_loss, ...status.train_metrics } });
  if (status.eval) add(status.eval.round, { test: status.eval.metrics });
  unstored.set(status.id, seen);
  return [...rounds, ...seen.values()].sort((a, b) => a.round - b.round);
}

// A figure may have any name, such as "constructor".
const valueIn = (named, name) => (named && Object.hasOwn(named, name) ? named[name] : null);
const pairsOf = (points, pick) => points.map((point) => [point.round, pick(point)]).filter(([, value]) => value != null);
const formatOf = (name) => (name === "accuracy" ? percent : number);

function choose(id, options, chosen) {
  replace(id, options.map(([value, text]) => make("option", { value }, text)));
  if (byId(id).value !== chosen) byId(id).value = chosen;
}

function drawFigure(id, name, shown) {
  const curves = shown.flatMap(({ status, points }, place) =>
    SIDES.map(([side, text]) => ({
      tone: place ? `other-${text}` : text,
      dashed: place > 0,
      name: shown.length > 1 ? `${status.id} ${text}` : text,
      pairs: pairsOf(points, (point) => valueIn(point[side], name)),
    })));
  drawCurves(id, name, curves, formatOf(name), shown[0].status.round_unit);
}

function drawSites(name, { status, points }) {
  const workers = new Map();
  for (const point of points) {
    for (const [shard, site] of Object.entries(point.sites ?? {})) workers.set(shard, site.worker ?? workers.get(shard));
  }
  const has = (side, figure) => points.some((point) => Object.values(point.sites ?? {}).some((site) => valueIn(site[side], figure) != null));
  const [side, figure] = [["test", name], ["test", "loss"]].find((pair) => has(...pair)) ?? ["train", "loss"];
  const curves = [...workers].map(([shard, worker]) => ({
    tone: `site-${shard % 8}`,
    name: worker ?? `shard ${shard}`,
    pairs: pairsOf(points, (point) => valueIn(point.sites?.[shard]?.[side], figure)),
    absent: points.filter((point) => point.sites?.[shard]?.absent).map((point) => point.round),
  }));
  drawCurves("sites", `${side === "test" ? "Test" : "Training"} ${figure} at each site`, curves, formatOf(figure), status.round_unit);
}

// [path, JSON] of each setting.
const flatten = (settings, path = "") =>
  Object.entries(settings).flatMap(([name, value]) =>
    value && typeof value === "object" && !Array.isArray(value) && Object.keys(value).length
      ? flatten(value, `${path}${name}.`) : [[path + name, JSON.stringify(value)]]);

function drawSettings(shown) {
  const all = shown.map(({ settings }) => new Map(flatten(settings)));
  const paths = [...new Set(all.flatMap((settings) => [...settings.keys()]))];
  const differs = (path) => all[0].get(path) !== all.at(-1).get(path);
  const row = (path) => [path, ...all.map((settings) => settings.get(path))].map((text) => make("span", differs(path) ? { class: "differs" } : {}, text));
  fill("settings", "Settings",
    table(["setting", ...shown.map(({ status }) => status.id)], [...paths.filter(differs), ...paths.filter((path) => !differs(path))].map(row)));
}

function drawSummary({ status, settings }) {
  const line = (...parts) => parts[0] && make("p", {}, ...parts);
  const evaluation = (lead, result) => line(figures(result?.metrics) && `${lead}${status.round_unit} ${result.round}: ${figures(result.metrics)}`);
  const spent = Object.entries(status.phase_seconds).filter(([, seconds]) => seconds >= 0.5).sort((a, b) => b[1] - a[1]);
  const lost = status.lost_seconds == null ? "" : `, and lost ${duration(status.lost_seconds)}`;
  fill("job", status.name === status.id ? status.id : `${status.name} (${status.id})`,
    obstacle(status) && make("p", { class: "notice" }, obstacle(status)),
    line(key(status.state),
      `${Object.keys(settings.strategy)[0]}, ${status.round_unit} ${roundOf(status)}, checkpoint ${status.checkpoint_round}, `,
      `${status.samples.toLocaleString()} samples`, pace(status) && `, ${pace(status)}`),
    line(status.queue_position > 0 && `Position ${status.queue_position} in the queue`,
      status.jobs_ahead.map((id, i) => [i ? ", " : ", behind ", jobLink(id)])),
    line(status.stopped_early && `Stopped early, after ${counted(status.evaluations_without_gain, "evaluation")} without a gain`),
    line(figures(status.train_metrics) && `Training: ${figures(status.train_metrics)}`),
    evaluation("Evaluation of ", status.eval),
    status.best_eval?.round !== status.eval?.round && evaluation("The best is ", status.best_eval),
    line(status.privacy && `Privacy spent: epsilon ${status.privacy.epsilon.toPrecision(4)} at delta ${status.privacy.delta}`),
    line(status.failures > 0 && `${status.state === "failed" ? "It had" : "It survived"} ${counted(status.failures, "failure")}${lost}.`),
    note([`Submitted ${date(status.submit_time)}${status.owner && ` by ${status.owner}`}`,
      status.start_time && `ran for ${duration(status.run_seconds)}`,
      status.last_commit_time && `last commit at ${clock(status.last_commit_time)}`].filter(Boolean).join(", ")),
    spent.length > 0 && note(`Time: ${spent.map(([phase, seconds]) => `${phase} ${duration(seconds)}`).join(", ")}`),
    status.advice && note(status.advice));
}

function drawActivity({ status, events, output }) {
  const { quorum } = status;
  const taskRow = (worker) => [worker.id, worker.phase, rate(worker.samples_per_second), duration(worker.idle_seconds), worker.last_error];
  fill("quorum", "Quorum",
    quorum?.reason ? make("p", {}, quorum.formed ? key("succeeded", "formed") : key("failed", "not formed"), quorum.reason)
      : note(status.state === "running" ? "No worker has claimed this job." : "There is none, as the job is not running."),
    status.workers.length > 0 && table(["worker", "phase", "samples/s", "idle", "last error"], status.workers.map(taskRow), ["idle"]));
  const eventRow = (event) => [clock(event.time), event.round, event.kind, event.worker, event.actor ? `${event.text} (by ${event.actor})` : event.text];
  fill("events", "Latest events", table(["time", "round", "event", "worker", ""], events.map(eventRow), ["time", "round"]));
  fill("output", output.length > 0 && "The trainers' latest output", make("pre", {}, output.map(([worker, text]) => `${worker} | ${text}`).join("\n")));
}

// `details` has the job, and then any job that it is compared with. `jobs` are all those with which
// it could be compared.
export function drawJob(details, metric, jobs) {
  const shown = details.map((job) => ({ ...job, points: pointsOf(job) }));
  const [own, other] = shown;
  const known = new Set(shown.flatMap(({ points }) => points.flatMap((point) => SIDES.flatMap(([side]) => Object.keys(point[side] ?? {})))));
  const names = [...known].filter((name) => name !== "loss").sort();
  const name = [metric, own.status.eval?.judged_by, "perplexity", "accuracy", ...Object.keys(own.status.eval?.metrics ?? {}), names[0]].find((one) => names.includes(one)) ?? "";
  choose("metric", names.map((one) => [one, one]), name);
  const others = jobs.map((job) => job.id).filter((id) => id !== own.status.id).sort();
  choose("versus", [["", "no other job"], ...others.map((id) => [id, id])], other?.status.id ?? "");
  drawSummary(own);
  drawFigure("loss", "loss", shown);
  drawFigure("figure", name, shown);
  drawSites(name, own);
  drawTimeline(own.timeline);
  drawTrust(own.status.trust);
  drawActivity(own);
  drawSettings(shown);
}
