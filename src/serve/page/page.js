// Shows /cuwake/status, and posts the buttons' actions. Every name goes into the page as text.
"use strict";

const WINDOW_SECONDS = 600;
const byId = (id) => document.getElementById(id);
// A row stays from one refresh to the next, so that a click or the focus is never lost.
const rows = new Map();

function element(tag, properties = {}, style = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.style, style);
  return made;
}

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

async function call(method, path) {
  const key = byId("key").value.trim();
  const response = await fetch(`/cuwake/${path}`, { method, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

async function act(title, path) {
  byId("outcome").textContent = `${title}…`;
  byId("outcome").textContent = await call("POST", path).then(() => `${title}: done`, (error) => `${title}: ${error.message}`);
  await refresh();
}

function showGpus({ gpus, models }) {
  byId("gpus").replaceChildren(...gpus.flatMap((gpu) => {
    const part = (name, bytes, style) => {
      const text = `${name} ${size(bytes)}`;
      return element("span", { textContent: text, title: text }, { width: `${100 * bytes / gpu.total_bytes}%`, ...style });
    };
    const colour = (name) => `hsl(${210 + 67 * models.findIndex((model) => model.name === name)} 55% 38%)`;
    const rest = gpu.used_bytes - gpu.models.reduce((sum, model) => sum + model.bytes, 0);
    const bar = element("div", { className: "bar" });
    bar.append(...gpu.models.map(({ name, bytes }) => part(name, bytes, { background: colour(name) })));
    if (rest > 0) bar.append(part("other", rest));
    const title = `GPU ${gpu.index}, ${gpu.name}: ${size(gpu.used_bytes)} of ${size(gpu.total_bytes)}`;
    return [element("div", { textContent: title }), bar];
  }));
}

function rowOf(name) {
  const row = byId("models").insertRow();
  const cells = Array.from({ length: 6 }, () => row.insertCell());
  for (const action of ["load", "park", "stop", "pin", "unpin"]) {
    const onclick = () => act(`${action} ${name}`, `${action}/${encodeURIComponent(name)}`);
    cells[4].append(element("button", { textContent: action, name: action, onclick }));
  }
  row.dataset.model = name;
  return rows.set(name, row).get(name);
}

function showModels({ models }) {
  for (const [name, row] of rows) {
    if (!models.some((model) => model.name === name) && rows.delete(name)) row.remove();
  }
  for (const { name, state, pinned, in_flight, waiting, error } of models) {
    const row = rows.get(name) ?? rowOf(name);
    const texts = { 0: name, 1: pinned ? `${state}, pinned` : state, 2: in_flight, 3: waiting, 5: error ?? "" };
    for (const [index, text] of Object.entries(texts)) row.cells[index].textContent = text;
    row.querySelector("[name=pin]").hidden = pinned;
    row.querySelector("[name=unpin]").hidden = !pinned;
  }
}

function showTimeline({ jobs, now }) {
  const recent = jobs.filter((job) => now - job.ended < WINDOW_SECONDS);
  const percent = (seconds) => `${100 * Math.min(seconds / WINDOW_SECONDS, 1)}%`;
  byId("timeline").replaceChildren(...[...new Set(recent.map((job) => job.model))].sort().flatMap((name) => {
    const lane = element("div", { className: "lane" });
    for (const { kind, failed, ended, seconds } of recent.filter((job) => job.model === name)) {
      const title = `${kind}, ${seconds.toFixed(2)} s, at ${new Date(1000 * ended).toLocaleTimeString()}`;
      const place = { right: percent(now - ended), width: percent(Math.min(seconds, WINDOW_SECONDS - now + ended)) };
      lane.append(element("span", { className: failed ? "failed" : kind, title }, place));
    }
    return [element("div", { textContent: name }), lane];
  }));
}

async function refresh() {
  try {
    const status = await call("GET", "status");
    [showGpus, showModels, showTimeline].forEach((show) => show(status));
    byId("trouble").textContent = "";
  } catch (error) {
    byId("trouble").textContent = error.message;
  }
}

byId("reload").onclick = () => act("reload", "reload");
(async function keepRefreshing() {
  await refresh();
  setTimeout(keepRefreshing, 1000);
})();
