// The page's drawings. Each is as wide as its section, so that its text keeps its size.
import { byId, duration, fill, key, label, make, note } from "./elements.js";

// The timeline's colours, each with the phases that it stands for. The rest are "preparing".
const TONES = {
  training: ["training"],
  evaluating: ["evaluating"],
  scoring: ["scoring"],
  sending: ["sending", "fetching", "syncing"],
  healing: ["healing"],
  preparing: [],
  idle: ["idle", "joining"],
  failed: ["failed"],
};
const LEFT = 62;

// For each chart's section, a function that gives the tooltip for a position along the chart.
const readouts = new Map();

function widthOf(id) {
  // An empty section is not laid out.
  if (!byId(id).hasChildNodes()) fill(id, " ");
  return Math.max(byId(id).clientWidth - 28, 200);
}

// A curve has a `tone`, a `name` and `pairs` of a round and a value. It may be `dashed`, and have
// the rounds in which its site was `absent`.
export function drawCurves(id, title, curves, format, unit) {
  const lines = curves.filter((curve) => curve.pairs.length);
  if (!lines.length) return fill(id, "");
  const width = widthOf(id);
  const [rounds, values] = [0, 1].map((side) => lines.flatMap(({ pairs }) => pairs.map((pair) => pair[side])));
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const absent = curves.flatMap((curve) => curve.absent ?? []);
  const last = Math.max(...rounds, ...absent, 1);
  const x = (round) => +(LEFT + ((width - LEFT - 8) * round) / last).toFixed(1);
  const y = (value) => +(high > low ? 150 - (140 * (value - low)) / (high - low) : 80).toFixed(1);
  const drawn = ({ tone, dashed, pairs }) => [
    make("polyline", { class: dashed ? `${tone} other` : tone, points: pairs.map(([round, value]) => `${x(round)},${y(value)}`).join(" ") }),
    make("circle", { class: tone, r: 3, cx: x(pairs.at(-1)[0]), cy: y(pairs.at(-1)[1]) }),
  ];
  const absences = (curve) => (curve.absent?.length ? `, absent in ${curve.absent.length} of the rounds shown` : "");
  fill(id, title,
    make("svg", { viewBox: `0 0 ${width} 176`, role: "img", "aria-label": `${title} by ${unit}` },
      [...new Set([low, (low + high) / 2, high])].map((level) => [
        make("line", { class: "grid", x1: x(0), x2: x(last), y1: y(level), y2: y(level) }),
        label(LEFT - 6, y(level) + 4, "end", format(level)),
      ]),
      [...new Set(absent)].map((round) => make("rect", { class: "absent", x: x(round) - 1.5, y: 153, width: 3, height: 7 })),
      label(x(0), 173, "start", "0"), label(x(last), 173, "end", `${unit} ${last}`),
      lines.map(drawn)),
    curves.filter((curve) => curve.pairs.length || curve.absent?.length).map((curve) =>
      key(curve.tone, `${curve.name} ${curve.pairs.length ? format(curve.pairs.at(-1)[1]) : ""}${absences(curve)}`)));
  readouts.set(id, (share) => {
    const distance = (round) => Math.abs(x(round) - share * width);
    const round = [...rounds, ...absent].reduce((best, next) => (distance(next) < distance(best) ? next : best));
    const valueOf = (curve) => {
      const pair = curve.pairs.find(([own]) => own === round);
      const text = [pair && format(pair[1]), curve.absent?.includes(round) && "absent"].filter(Boolean).join(", ");
      return text && key(curve.tone, `${curve.name}: ${text}`);
    };
    return [make("strong", {}, `${unit} ${round}`), ...curves.map(valueOf).filter(Boolean)];
  });
}

function showValues(event) {
  const [tip, chart] = [byId("tip"), event.target.closest?.("svg")];
  const readout = readouts.get(chart?.parentElement.id);
  tip.hidden = !readout;
  if (!readout) return;
  const box = chart.getBoundingClientRect();
  tip.replaceChildren(...readout((event.clientX - box.left) / box.width));
  const within = (wanted, size, room) => `${Math.max(0, Math.min(wanted, room - size - 8))}px`;
  tip.style.left = "0";
  tip.style.top = within(event.clientY + 14, tip.offsetHeight, innerHeight);
  tip.style.left = within(event.clientX + 14, tip.offsetWidth, innerWidth);
}

// "pointerdown" is for touch screens.
for (const kind of ["pointermove", "pointerdown"]) addEventListener(kind, showValues);

// A span is [phase, begin, end], in seconds ago.
export function drawTimeline(lanes) {
  const entries = Object.entries(lanes);
  if (!entries.length) return fill("timeline", "");
  const width = widthOf("timeline");
  const [left, letters] = width < 600 ? [76, 10] : [150, 21];
  const oldest = Math.max(...entries.map(([, spans]) => spans[0][1]));
  const newest = Math.min(...entries.map(([, spans]) => spans.at(-1)[2]));
  const x = (ago) => left + ((width - left) * (oldest - ago)) / Math.max(oldest - newest, 1e-3);
  const toneOf = (phase) => Object.keys(TONES).find((tone) => TONES[tone].includes(phase)) ?? "preparing";
  const bottom = 22 * entries.length + 12;
  fill("timeline", "Timeline",
    make("svg", { viewBox: `0 0 ${width} ${bottom + 4}`, role: "img", "aria-label": "What each worker did" },
      entries.map(([worker, spans], row) => [
        label(left - 8, 22 * row + 13, "end", worker.length > letters ? `…${worker.slice(1 - letters)}` : worker),
        spans.map(([phase, begin, end]) =>
          make("rect", { class: toneOf(phase), x: x(begin), y: 22 * row, width: x(end) - x(begin) + 0.5, height: 17 },
            make("title", {}, `${worker}: ${phase} for ${(begin - end).toFixed(1)} s`))),
      ]),
      label(left, bottom, "start", `${duration(oldest)} ago`),
      label(width, bottom, "end", newest < 2 ? "now" : `${duration(newest)} ago`)),
    Object.keys(TONES).map((tone) => key(tone)));
}

export function drawTrust(matrix) {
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
