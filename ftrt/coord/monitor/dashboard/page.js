// Fetches the status, and draws the headline, the tiles and the lists.

import { costOf, drawCharts, toneOf } from "./charts.js";
import { follow } from "./orders.js";
import { URGENCY, drawReplicas, turnPage } from "./replicas.js";
import { $, briefly, clock, count, duration, element, fill, request, rounded, write } from "./text.js";

const REFRESH_MS = 500;
const SHORTEST_SPAN_S = 10;
const HEADLINES = {
  waiting: ["waiting", "Waiting"],
  starting: ["healing", "Starting"],
  training: ["training", "Training"],
  slowed: ["waiting", "Slowed"],
  "short-handed": ["waiting", "Short-handed"],
  unsaved: ["down", "Not saving"],
  healing: ["healing", "Healing"],
  paused: ["healing", "Paused"],
  dropping: ["down", "Dropping steps"],
  stalled: ["down", "Stalled"],
  starved: ["down", "Too few replicas"],
  down: ["down", "Down"],
  stopped: ["left", "Stopped"],
  finishing: ["left", "Finishing"],
  finished: ["left", "Finished"],
  failed: ["down", "Failed"],
};

let status = null;
// Why the status is not up to date, if it is not.
let silence = "";
let farewell = null;

function headline(tone, word, sentence) {
  $("verdict").className = `pill ${tone}`;
  write($("verdict"), word);
  write($("sentence"), `${sentence[0].toUpperCase()}${sentence.slice(1)}.`);
  document.title = `${word} · ftrt`;
}

function drawHeadline() {
  const isOver = ["finished", "failed", "stopped"].includes(status?.health);
  const since = status === null ? "" : ` since ${clock(status.time, Date.now() / 1000)}`;
  document.body.classList.toggle("stale", Boolean(silence) && !isOver);
  document.body.classList.toggle("silent", Boolean(silence));
  if (silence && !isOver) return headline("down", "No contact", `no news${since}: ${silence}`);
  const closed = silence ? `. The dashboard has been closed${since}` : "";
  headline(...HEADLINES[status.health], status.summary + closed);
}

function tile(id, value, note) {
  write($(id), value);
  write($(`${id}-note`), note);
}

function stepsHit({ mended_steps, dropped_steps, undone_steps }) {
  const counts = { mended: mended_steps, dropped: dropped_steps, undone: undone_steps };
  return Object.entries(counts).filter(([, n]) => n).map(([how, n]) => `${count(n, "step")} ${how}`);
}

function drawTiles() {
  const states = {};
  for (const { state } of [...status.replicas, ...status.gone]) states[state] = (states[state] ?? 0) + 1;
  const total = status.replicas.length + (states.down ?? 0);
  const others = URGENCY.filter((state) => state !== "training" && states[state]);
  const { steps_per_second: rate, committed_share: share, checkpoint: saved } = status;
  const quorum = status.quorum_id ? `quorum ${status.quorum_id}, ` : "";
  tile("step", status.step.toLocaleString(), `${quorum}up ${duration(status.time - status.started)}`);
  const worded = (state) => (state !== "left" ? state : `${states.left === 1 ? "has" : "have"} left`);
  tile(
    "training",
    total ? `${(states.training ?? 0).toLocaleString()} of ${total.toLocaleString()}` : "none",
    others.map((state) => `${states[state]} ${worded(state)}`).join(", ") || `${status.min_replicas} needed`,
  );
  tile("rate", rounded(rate), rate ? `${briefly(1 / rate)} a step` : "no recent step");
  if (saved === null) {
    tile("saved", "–", "none reported");
  } else {
    const age = saved.time === null ? "resumed from it" : `${duration(status.time - saved.time)} ago`;
    const behind = count(Math.max(status.step - saved.step, 0), "step");
    tile("saved", saved.step.toLocaleString(), `${age}, ${behind} back`);
  }
  tile("share", share === null ? "–" : `${(share * 100).toFixed(1)}%`, `${duration(status.lost_s)} lost`);
  tile("cost", duration(status.fault_cost_s), stepsHit(status).join(", ") || "no step dropped");
}

function drawList(list, entries) {
  const make = () => {
    const item = element("li");
    item.append(element("time"), element("span", "kind"), element("span", "text"), element("b"));
    return item;
  };
  fill(list, entries.toReversed(), make, (item, { time, tone, cells }) => {
    item.className = tone;
    [clock(time, status.time), ...cells].forEach((text, index) => write(item.children[index], text));
  });
}

function drawSetbacks() {
  const unlisted = status.unlisted_setbacks;
  write($("unlisted"), unlisted ? `${count(unlisted, "older, cheaper setback")} not marked` : "");
  const causes = Object.entries(status.cost_by_cause).sort(([, a], [, b]) => b - a);
  write($("causes"), causes.map(([cause, seconds]) => `${cause} ${duration(seconds)}`).join(", "));
  const entries = status.setbacks.map((setback) => {
    const short = setback.short_handed_s >= 0.05 ? [`${duration(setback.short_handed_s)} short-handed`] : [];
    const at = new RegExp(`step ${setback.step}\\b`).test(setback.text) ? [] : [`at step ${setback.step.toLocaleString()}`];
    const text = [setback.text, [...at, ...stepsHit(setback), ...short].join(", ")].filter(Boolean).join("; ");
    const cost = `${duration(costOf(setback))}${setback.ongoing ? " so far" : ""}`;
    return { time: setback.time, tone: toneOf(setback), cells: [setback.cause, text, cost] };
  });
  drawList($("setbacks"), entries);
}

function drawEvents() {
  const events = status.events.filter((event) => event.warning || !$("only-warnings").checked);
  const entries = events.map(({ time, kind, text, warning }) => {
    return { time, tone: warning ? `warning ${toneOf({ cause: kind })}` : "", cells: [kind, text] };
  });
  drawList($("events"), entries);
}

function draw() {
  if (status === null && !silence) return;
  drawHeadline();
  if (status === null) return;
  const first = Math.min(status.started, status.time - SHORTEST_SPAN_S);
  const start = Math.max(first, status.time - Number($("window").value));
  drawTiles();
  drawCharts(status, start);
  drawReplicas(status, start);
  drawSetbacks();
  drawEvents();
  follow(status);
}

// A server that shuts down sends its last status this way.
function awaitFarewell() {
  farewell = new WebSocket(new URL("farewell", location.href.replace(/^http/, "ws")));
  farewell.onmessage = ({ data }) => {
    status = JSON.parse(data);
    silence = "the dashboard was shut down before the job had finished";
    farewell.came = true;
    draw();
  };
}

async function refresh() {
  try {
    const latest = await request("status.json");
    if (!farewell?.came || latest.time > status.time) {
      [status, silence] = [latest, ""];
      if (farewell === null || farewell.readyState === WebSocket.CLOSED) awaitFarewell();
    }
  } catch (error) {
    if (!farewell?.came) silence = error.message;
  }
  setTimeout(refresh, document.hidden || farewell?.came ? 10 * REFRESH_MS : REFRESH_MS);
  draw();
}

$("previous").onclick = () => draw(turnPage(-1));
$("next").onclick = () => draw(turnPage(1));
for (const id of ["filter", "window", "only-warnings"]) $(id).oninput = draw;
refresh();
