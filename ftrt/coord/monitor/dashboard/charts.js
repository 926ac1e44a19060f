// Curves over time, with the setbacks marked on them.

import { $, clock, drawAxis, duration, element, fill, labels, rounded, write } from "./text.js";

const BARS = 120;
const [WIDTH, HEIGHT] = [1000, 100];
const MARK_SLOTS = 100;
const TONES = { kill: "operator", drain: "operator", wait: "waiting", pause: "waiting" };

export const toneOf = (setback) => TONES[setback.cause] ?? "down";
export const costOf = (setback) => setback.lost_s + setback.short_handed_s;

function countAt(points, time) {
  const next = points.findIndex(([at]) => at > time);
  if (next <= 0) return points.at(next)?.[1] ?? 0;
  const [[from, before], [to, after]] = [points[next - 1], points[next]];
  return before + ((after - before) * (time - from)) / (to - from);
}

// `totals` are pairs of a time and a running count.
function rateSeries(title, totals, latest, start, { time: now, health }) {
  const underWay = ["training", "slowed", "short-handed"].includes(health) ? latest : 0;
  const width = (now - start) / BARS;
  const last = totals.at(-1)?.[0] ?? start;
  const points = Array.from({ length: BARS }, (_, bar) => {
    const [from, to] = [start + bar * width, Math.min(start + (bar + 1) * width, last)];
    const value = to > from ? (countAt(totals, to) - countAt(totals, from)) / (to - from) : underWay;
    return { time: from + width, value };
  });
  return { title, points, latest: rounded(latest), isRate: true };
}

function meanSeries(name, title, curve, start) {
  // One point before the window carries the line to its edge.
  const after = curve.findIndex(([time]) => time >= start);
  const shown = after < 0 ? [] : curve.slice(Math.max(after - 1, 0));
  const points = shown.map(([time, step, value]) => ({ time, step, value }));
  return { name, title, points, latest: rounded(curve.at(-1)[2], 4) };
}

function outline({ points, isRate }, x, y) {
  if (isRate) {
    const bars = points.map(({ time, value }) => `V${y(value)}H${x(time)}`);
    return `M0 ${HEIGHT}${bars.join("")}V${HEIGHT}`;
  }
  // A value that is not finite leaves a gap, and a point that stands alone still shows.
  return points
    .map(({ time, value }, index) => {
      if (value === null) return "";
      const joined = (points[index - 1]?.value ?? null) !== null;
      return joined ? `L${x(time)} ${y(value)}` : `M${x(time)} ${y(value)}h0`;
    })
    .join("");
}

function bounds(low, high) {
  if (low === high) return [rounded(high), ""];
  let digits = 3;
  while (digits < 17 && rounded(low, digits) === rounded(high, digits)) digits++;
  return [rounded(high, digits), rounded(low, digits)];
}

function svg(tag) {
  return document.createElementNS("http://www.w3.org/2000/svg", tag);
}

function newChart() {
  const [figure, caption, plot] = [element("figure"), element("figcaption"), element("div", "plot")];
  const [picture, scale] = [svg("svg"), element("div", "scale")];
  picture.setAttribute("viewBox", `0 0 ${WIDTH} ${HEIGHT}`);
  picture.setAttribute("preserveAspectRatio", "none");
  picture.setAttribute("role", "img");
  picture.append(svg("path"));
  caption.append(element("bdi"), element("b"));
  plot.append(picture, element("div", "marks"));
  figure.append(caption, scale, plot, element("div", "axis"));
  plot.onpointermove = (event) => {
    const box = plot.getBoundingClientRect();
    figure.pointed = (event.clientX - box.left) / box.width;
    figure.drawValue();
  };
  plot.onpointerleave = () => {
    figure.pointed = undefined;
    figure.drawValue();
  };
  return figure;
}

// Setbacks that fall together share one mark, in the colour of the costliest.
function marksOf(setbacks, start, now) {
  const slots = new Map();
  for (const setback of setbacks.filter(({ time }) => time >= start)) {
    const slot = Math.floor((MARK_SLOTS * (setback.time - start)) / (now - start));
    slots.set(slot, [...(slots.get(slot) ?? []), setback]);
  }
  return [...slots.values()].map((together) => {
    const worst = together.toSorted((a, b) => costOf(b) - costOf(a)).slice(0, 5);
    const lines = worst.map((l) => `${clock(l.time, now)} ${l.text}: ${duration(costOf(l))}`);
    const left = `${(100 * (worst[0].time - start)) / (now - start)}%`;
    return { left, tone: toneOf(worst[0]), title: lines.join("\n") };
  });
}

function drawChart(figure, series, marks, start, now) {
  const [caption, scale, plot, axis] = figure.children;
  const values = series.points.map(({ value }) => value).filter((value) => value !== null);
  const [low, high] = [series.isRate ? 0 : Math.min(...values), Math.max(...values)];
  const x = (time) => ((WIDTH * (time - start)) / (now - start)).toFixed(1);
  const level = (value) => (high > low ? (value - low) / (high - low) : series.isRate ? 0 : 0.5);
  const y = (value) => (HEIGHT - 1 - (HEIGHT - 3) * level(value)).toFixed(1);
  figure.className = series.isRate ? "rate" : "mean";
  write(caption.firstChild, series.title);
  caption.firstChild.title = series.name ?? "";
  plot.firstChild.setAttribute("aria-label", `${series.title} over time`);
  plot.querySelector("path").setAttribute("d", outline(series, x, y));
  fill(scale, values.length ? bounds(low, high) : [], () => element("span"), write);
  fill(plot.lastChild, marks, () => element("i"), (node, { left, tone, title }) => {
    Object.assign(node, { className: tone, title }).style.left = left;
  });
  drawAxis(axis, start, now);
  figure.drawValue = () => {
    const time = start + figure.pointed * (now - start);
    const point = series.points.find((candidate) => candidate.time >= time);
    const place = point?.step === undefined ? "" : `step ${point.step.toLocaleString()}, `;
    const pointed = point && `${place}${clock(point.time, now)}: ${rounded(point.value, 4)}`;
    write(caption.lastChild, pointed ?? series.latest);
  };
  figure.drawValue();
}

export function drawCharts(status, start) {
  const now = status.time;
  const titles = labels(Object.keys(status.curves));
  const all = Object.entries(status.curves).map(([name, curve]) =>
    meanSeries(name, titles.get(name), curve, start),
  );
  all.unshift(
    status.samples_per_second === null
      ? rateSeries("Steps per second", status.progress, status.steps_per_second, start, status)
      : rateSeries("Samples per second", status.samples, status.samples_per_second, start, status),
  );
  const marks = marksOf(status.setbacks, start, now);
  fill($("charts"), all, newChart, (figure, series) => drawChart(figure, series, marks, start, now));
}
