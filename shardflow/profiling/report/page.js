"use strict";

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("chart").textContent);
const stragglers = new Set(run.stragglers);
for (const rank of run.ranks) {
  // By the step's position in the run. A rank that lacks a step has a hole there.
  rank.steps = [];
  for (const [column, ...values] of rank.rows) {
    rank.steps[column] = Object.fromEntries(run.times.map((name, index) => [name, values[index]]));
  }
}

const PARTS = [
  ["computing", "Computation alone", (t) => t.computation - t.overlap],
  ["overlapped", "Overlap", (t) => t.overlap],
  ["transferring", "Communication alone", (t) => t.communication - t.overlap - t.waiting],
  ["waiting", "Waiting for other ranks", (t) => t.waiting],
  ["other", "Others", (t) => t.others],
];
const MEASURES = [
  ["Waiting", (t) => t.waiting, "A straggler stays pale: it waits least, because the others wait for it."],
  ["Communication that nothing hides", (t) => t.communication - t.overlap, ""],
  ["Computation", (t) => t.computation, ""],
  ["Idle time", (t) => t.idle, ""],
  ["Step time", (t) => t.step, ""],
];
const RAMP = [[253, 243, 222], [243, 170, 92], [206, 72, 42], [106, 20, 44]];
const MOST_BARS = 250;
const CELLS_IN_A_BAND = 256;
const MOST_BANDS = 16;
const MARGIN = 72;

function duration(ns) {
  const [unit, size] = [["s", 1e9], ["ms", 1e6], ["µs", 1e3]].find(([, n]) => Math.abs(ns) >= n) ?? ["ns", 1];
  return ns ? `${Number((ns / size).toPrecision(3))} ${unit}` : "0";
}

/** The least of 1, 2, 5, 10, 20, ... that is at least `value`. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 2, 5, 10].find((factor) => factor * power >= value) * power;
}

function showTip(event, title, times) {
  const tip = byId("tip");
  tip.hidden = !times;
  if (!times) return;
  const parts = PARTS.map(([, label, value]) => `${label}: ${duration(value(times))}`);
  tip.textContent = [`${title}: ${duration(times.step)}`, ...parts].join("\n");
  const left = event.clientX + 14 + tip.offsetWidth > innerWidth ? event.clientX - tip.offsetWidth - 14 : event.clientX + 14;
  tip.style.left = `${Math.max(left, 0)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight)}px`;
}

function mean(ranks, first, end) {
  const steps = ranks.flatMap((rank) => rank.steps.slice(first, end).filter(Boolean));
  const meanOf = (name) => steps.reduce((sum, times) => sum + times[name], 0) / steps.length;
  return steps.length ? Object.fromEntries(run.times.map((name) => [name, meanOf(name)])) : null;
}

function drawBars() {
  const svg = byId("bars");
  const add = (tag, attributes, text = "") => {
    const element = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    return element;
  };
  const chosen = byId("rank").value;
  const ranks = run.ranks.filter((rank) => (chosen ? String(rank.rank) === chosen : rank.typical));
  const stepsInABar = Math.ceil(run.steps.length / MOST_BARS);
  const bars = [];
  for (let first = 0; first < run.steps.length; first += stepsInABar) {
    const end = Math.min(first + stepsInABar, run.steps.length);
    const title = end - first > 1 ? `Mean of steps ${run.steps[first]} to ${run.steps[end - 1]}` : `Step ${run.steps[first]}`;
    bars.push({ label: run.steps[first], title, times: mean(ranks, first, end) });
  }

  svg.replaceChildren();
  const { width, height } = svg.getBoundingClientRect();
  const tallest = Math.max(1, ...bars.map(({ times }) => (times ? times.step - Math.min(times.others, 0) : 0)));
  const tick = roundUp(tallest / 6);
  const top = Math.ceil(tallest / tick) * tick;
  const y = (ns) => 12 + (height - 36) * (1 - ns / top);
  for (let ns = 0; ns <= top; ns += tick) {
    add("line", { x1: MARGIN, x2: width, y1: y(ns), y2: y(ns) });
    add("text", { x: MARGIN - 8, y: y(ns) + 4, "text-anchor": "end" }, duration(ns));
  }
  add("text", { x: MARGIN - 8, y: height - 6, "text-anchor": "end" }, "step");
  const slot = Math.max(width - MARGIN, 1) / bars.length;
  const thickness = Math.min(slot * 0.78, 110);
  const labelEvery = roundUp((8 * bars.at(-1).label.length + 16) / slot);
  bars.forEach(({ label, title, times }, index) => {
    const middle = MARGIN + slot * (index + 0.5);
    const x = middle - thickness / 2;
    if (index % labelEvery === 0) add("text", { x: middle, y: height - 6, "text-anchor": "middle" }, label);
    if (!times) return;
    let sum = 0;
    for (const [name, , value] of PARTS) {
      const ns = Math.max(value(times), 0);
      sum += ns;
      add("rect", { class: name, x, width: thickness, y: y(sum), height: y(0) - y(ns) });
    }
    // Under VisualDL's definitions the parts can outgrow the step. A line then shows where it ended.
    if (times.others < 0) add("line", { class: "end", x1: x, x2: x + thickness, y1: y(times.step), y2: y(times.step) });
    const target = add("rect", { class: "target", x: middle - slot / 2, width: slot, y: 0, height });
    target.onpointermove = (event) => showTip(event, title, times);
  });
}

function colour(share) {
  const position = share * (RAMP.length - 1);
  const low = Math.min(Math.floor(position), RAMP.length - 2);
  return `rgb(${RAMP[low].map((value, index) => Math.round(value + (RAMP[low + 1][index] - value) * (position - low)))})`;
}

/** Ranks are rows until there are many. They then run across, in bands, so that each stays wide enough to be seen. */
function mapAxes() {
  const ranks = { name: "rank", labels: run.ranks.map((rank) => String(rank.rank)), marked: run.ranks.map((rank) => stragglers.has(rank.rank)) };
  const steps = { name: "step", labels: run.steps, marked: [] };
  const turned = run.ranks.length > 32 && run.ranks.length > run.steps.length;
  const cell = (x, y) => {
    const [rank, column] = turned ? [run.ranks[x], y] : [run.ranks[y], x];
    return { rank: rank?.rank, step: run.steps[column], times: rank?.steps[column] };
  };
  return turned ? { across: ranks, down: steps, cell } : { across: steps, down: ranks, cell };
}

function drawMap() {
  const [, measure, hint] = MEASURES[byId("measure").value];
  let most = 0;
  for (const rank of run.ranks) rank.steps.forEach((times) => (most = Math.max(most, measure(times))));
  byId("heat-hint").textContent = hint;
  byId("least").textContent = "0";
  byId("most").textContent = duration(most);

  const axes = mapAxes();
  const count = axes.across.labels.length;
  const bands = Math.min(Math.ceil(count / CELLS_IN_A_BAND), MOST_BANDS);
  const inABand = Math.ceil(count / bands);
  const width = Math.max(byId("map").offsetWidth - 18, 240); // That leaves room for a scroll bar.
  const canvases = [];
  for (let first = 0; first < count; first += inABand) {
    canvases.push(drawBand(axes, first, inABand, width, 400 / bands, (times) => measure(times) / (most || 1)));
  }
  byId("map").replaceChildren(...canvases);
}

function drawBand({ across, down, cell }, first, count, width, room, shareOf) {
  const rows = down.labels.length;
  const end = Math.min(first + count, across.labels.length);
  const cellWidth = (width - MARGIN) / count;
  const cellHeight = Math.min(Math.max(Math.floor(room / rows), Math.min(2, 8000 / rows)), 26);
  const bottom = rows * cellHeight;
  const canvas = document.createElement("canvas");
  const scale = Math.min(devicePixelRatio, 2);
  [canvas.width, canvas.height] = [width * scale, (bottom + 28) * scale];
  canvas.style.width = `${width}px`;
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);

  const cells = [];
  for (let x = first; x < end; x++) {
    for (let y = 0; y < rows; y++) {
      const { times } = cell(x, y);
      if (times) cells.push([Math.max(shareOf(times), 0), x - first, y]);
    }
  }
  if (cellWidth < 1 || cellHeight < 1) cells.sort((a, b) => a[0] - b[0]); // Where cells share a pixel, the highest shows.
  const gap = cellWidth > 10 && cellHeight > 10 ? 1 : 0;
  for (const [share, x, y] of cells) {
    const left = Math.round(x * cellWidth);
    pen.fillStyle = colour(share);
    pen.fillRect(MARGIN + left, y * cellHeight, Math.max(Math.round((x + 1) * cellWidth) - left - gap, 1), Math.max(cellHeight - gap, 1));
  }

  const style = getComputedStyle(document.body);
  const label = (text, marked, x, y) => {
    pen.font = `${marked ? "bold " : ""}12px ${style.fontFamily}`;
    pen.fillStyle = style.getPropertyValue(marked ? "--problem" : "--faint");
    pen.fillText(text, x, y);
  };
  // Stragglers get labels first, as far as there is room, and the regular ones make way for them.
  const labelled = (axis, from, to, every) => {
    const all = Array.from({ length: to - from }, (_, index) => from + index);
    const marked = all.filter((index) => axis.marked[index]);
    const regular = all.filter((index) => (index - from) % every === 0 && marked.every((other) => Math.abs(other - index) >= every));
    const spaced = marked.reduce((kept, index) => (index - kept.at(-1) < every ? kept : [...kept, index]), []);
    return [...regular, ...spaced];
  };
  [pen.textBaseline, pen.textAlign] = ["middle", "right"];
  for (const y of labelled(down, 0, rows, Math.ceil(14 / cellHeight))) {
    label(`${down.name} ${down.labels[y]}`, down.marked[y], MARGIN - 8, Math.max((y + 0.5) * cellHeight, 6));
  }
  label(across.name, false, MARGIN - 20, bottom + 14);
  pen.textAlign = "center";
  const every = 2 ** Math.max(Math.ceil(Math.log2((8 * across.labels.at(-1).length + 16) / cellWidth)), 0);
  for (const x of labelled(across, first, end, every)) {
    const middle = MARGIN + (x - first + 0.5) * cellWidth;
    label(across.labels[x], across.marked[x], Math.min(middle, width - 4 * across.labels[x].length), bottom + 14);
    if (across.marked[x]) pen.fillRect(middle - 1, bottom + 1, 2, 5);
  }

  const under = ({ offsetX, offsetY }) =>
    offsetX < MARGIN ? {} : cell(first + Math.floor((offsetX - MARGIN) / cellWidth), Math.floor(offsetY / cellHeight));
  canvas.onpointermove = (event) => {
    const { rank, step, times } = under(event);
    showTip(event, `Rank ${rank}, step ${step}`, times);
  };
  canvas.onclick = (event) => {
    const { rank, times } = under(event);
    if (!times) return;
    byId("rank").value = rank;
    drawBars();
    byId("steps").scrollIntoView({ block: "nearest" });
  };
  return canvas;
}

function sortBy(heading) {
  const isName = heading.classList.contains("name");
  const before = heading.getAttribute("aria-sort");
  const ascending = before ? before === "descending" : isName;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const body = heading.closest("table").tBodies[0];
  const names = new Intl.Collator(undefined, { numeric: true });
  const compare = (a, b) => ("value" in a.dataset ? a.dataset.value - b.dataset.value : names.compare(a.textContent, b.textContent));
  const rows = [...body.rows].sort((a, b) => (ascending ? 1 : -1) * compare(a.cells[heading.cellIndex], b.cells[heading.cellIndex]));
  for (const row of rows) body.append(row);
}

for (const [name, label] of PARTS) {
  const item = byId("legend").appendChild(document.createElement("li"));
  item.append(Object.assign(document.createElement("span"), { className: `swatch ${name}` }), label);
}
for (const { rank } of run.ranks) byId("rank").add(new Option(stragglers.has(rank) ? `${rank} (straggler)` : rank, rank));
MEASURES.forEach(([label], index) => byId("measure").add(new Option(label, index)));
// The map opens on the first measure that has anything to show.
byId("measure").value = Math.max(MEASURES.findIndex(([, measure]) => run.ranks.some((rank) => rank.steps.some(measure))), 0);
byId("ramp").style.background = `linear-gradient(to right, ${RAMP.map((rgb) => `rgb(${rgb})`)})`;
for (const heading of document.querySelectorAll("th")) heading.onclick = () => sortBy(heading);
for (const id of ["bars", "map"]) byId(id).onpointerleave = () => showTip();
byId("rank").onchange = drawBars;
byId("measure").onchange = drawMap;

function draw() {
  drawBars();
  drawMap();
}
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
draw();
