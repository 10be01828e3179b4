// Makes elements and formats values. Text only ever becomes text nodes, never markup.

const SVG_TAGS = new Set(["svg", "rect", "line", "polyline", "circle", "text", "title"]);

export function make(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(3).filter((child) => child || child === 0));
  return node;
}

export const byId = (id) => document.getElementById(id);

// What has not changed is left alone, so that it stays selected, open and focused.
export function replace(id, ...children) {
  const fresh = make("div", {}, ...children);
  if (byId(id).innerHTML !== fresh.innerHTML) byId(id).replaceChildren(...fresh.childNodes);
}

// A section without a title is empty, and so is not shown.
export const fill = (id, title, ...children) => replace(id, title && [make("h2", {}, title), ...children]);

export const key = (tone, text = tone) => make("span", { class: `key ${tone}` }, text);
export const note = (text) => make("p", { class: "faint" }, text);
export const label = (x, y, anchor, text) => make("text", { x, y, "text-anchor": anchor }, String(text));
export const jobLink = (id) => make("a", { href: `#${id}` }, id);

// A narrow screen leaves out the columns that are `spare`.
export function table(names, rows, spare = []) {
  const row = (tag, cells) =>
    make("tr", {}, cells.map((cell, i) => make(tag, spare.includes(names[i]) ? { class: "spare" } : {}, cell)));
  return make("table", {}, row("th", names), rows.map((cells) => row("td", cells)));
}

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const number = (value) => (value == null ? "" : String(+value.toPrecision(4)));
export const percent = (value) => `${+(100 * value).toFixed(1)}%`;
export const rate = (value) => (value >= 100 ? Math.round(value).toLocaleString() : value > 0 ? String(+value.toPrecision(3)) : "");
export const clock = (time) => new Date(time).toLocaleTimeString([], { hour12: false });
export const date = (time) => `${new Date(time).toLocaleDateString([], { month: "short", day: "numeric" })} ${clock(time)}`;

export function duration(seconds) {
  if (seconds < 120) return `${seconds < 10 ? +seconds.toFixed(1) : Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export const figures = (named = {}) =>
  Object.entries(named).map(([name, value]) => `${name} ${number(value) || "NaN"}`).join(", ");

// The remaining functions take a job's status. In the list of jobs, a status lacks the fields that
// are zero.

export const obstacle = (job) => (job.waiting_for ? `Waiting for ${job.waiting_for}` : job.reason);
export const roundOf = (job) => `${job.round ?? 0} of ${job.total_rounds || counted(job.total_epochs ?? 0, "epoch")}`;

export function pace(job) {
  const speed = job.tokens_per_second ? `${rate(job.tokens_per_second)} tokens/s` : job.samples_per_second && `${rate(job.samples_per_second)} samples/s`;
  return [job.seconds_left != null && `${duration(job.seconds_left)} left`, speed].filter(Boolean).join(", ");
}
