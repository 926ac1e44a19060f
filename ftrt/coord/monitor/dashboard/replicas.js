// The table of replicas, a page at a time.

import { askTo } from "./orders.js";
import { $, briefly, clock, drawAxis, duration, element, fill, labels, write } from "./text.js";

const PAGE_SIZE = 50;
export const URGENCY = [
  "lagging", "down", "absent", "healing", "donating", "waiting", "training", "left",
];

const byName = new Intl.Collator(undefined, { numeric: true }).compare;
const rows = new Map();
let page = 0;

export function turnPage(by) {
  page += by;
}

function newRow(id) {
  const tr = element("tr");
  const cell = (className, ...children) => {
    const td = tr.appendChild(element("td", className));
    td.append(...children);
    return td;
  };
  // On a phone there are no column heads, so each cell shows its own.
  const number = (head) => {
    const td = cell("number");
    td.dataset.head = head;
    return td;
  };
  const row = { tr, name: element("bdi"), detail: element("small"), note: element("small", "note") };
  cell("name", row.name, row.detail, row.note).title = id;
  cell("now", (row.state = element("span")));
  for (const head of ["Step", "Batch", "Quota", "Waits", "Heartbeat", "Healing", "Down"]) {
    row[head.toLowerCase()] = number(head);
  }
  cell("time", (row.track = element("div", "track")));
  const [drain, kill] = ["Drain", "Kill"].map((verb) => {
    const button = element("button", "", verb);
    button.setAttribute("aria-label", `${verb} ${id}`);
    button.onclick = () => askTo(verb, row.replica);
    return button;
  });
  cell("action", drain, kill);
  return Object.assign(row, { drain, kill });
}

function drawTrack(track, timeline, start, now) {
  const percent = (seconds) => `${(100 * seconds) / (now - start)}%`;
  const spans = timeline
    .map(([from, state], index) => ({ from, state, to: timeline[index + 1]?.[0] ?? now }))
    .filter((span) => span.to > start);
  fill(track, spans, () => element("i"), (span, { from, to, state }) => {
    span.className = state;
    span.title = `${state} for ${duration(to - from)} from ${clock(from, now)}`;
    span.style.left = percent(Math.max(from - start, 0));
    span.style.width = percent(to - Math.max(from, start));
  });
}

function isOverdue(replica, status) {
  return replica.state !== "left" && replica.last_heartbeat_s > status.heartbeat_timeout_s / 2;
}

function drawRow(replica, label, showJob, status, start) {
  const id = replica.replica_id;
  if (!rows.has(id)) rows.set(id, newRow(id));
  const row = Object.assign(rows.get(id), { replica });
  const spent = (state) => (replica.seconds[state] ? duration(replica.seconds[state]) : "–");
  const known = (value, show) => (value === null ? "–" : show(value));
  write(row.name, label);
  row.detail.title = [showJob ? replica.job : "", replica.data].filter(Boolean).join(" ");
  write(row.detail, row.detail.title);
  write(row.note, replica.note);
  row.state.className = `state ${replica.state}`;
  write(row.state, replica.state);
  write(row.step, replica.step.toLocaleString());
  write(row.batch, known(replica.batch_s, briefly));
  write(row.quota, known(replica.quota, String));
  write(row.waits, known(replica.waiting_share, (share) => `${(100 * share).toFixed(0)}%`));
  write(row.heartbeat, duration(replica.last_heartbeat_s));
  row.heartbeat.classList.toggle("overdue", isOverdue(replica, status));
  write(row.healing, spent("healing"));
  write(row.down, spent("down"));
  drawTrack(row.track, replica.timeline, start, status.time);
  row.drain.hidden = !replica.can_drain;
  row.kill.hidden = !replica.can_kill;
  return row.tr;
}

export function drawReplicas(status, start) {
  const everyone = [...status.replicas, ...status.gone];
  const words = $("filter").value.toLowerCase().split(/\s+/);
  const found = everyone.filter((replica) => {
    const text = `${replica.replica_id} ${replica.state} ${replica.note}`.toLowerCase();
    return words.every((word) => text.includes(word));
  });
  const paged = found.length > PAGE_SIZE;
  // Whoever holds the job up comes before the hundreds that wait for it, or have died.
  const isSuspect = (r) => !["down", "left"].includes(r.state) && (r.note || isOverdue(r, status));
  const urgency = (r) => (paged ? URGENCY.indexOf(r.state) - (isSuspect(r) ? URGENCY.length : 0) : 0);
  found.sort((a, b) => urgency(a) - urgency(b) || byName(a.replica_id, b.replica_id));
  page = Math.max(0, Math.min(page, Math.ceil(found.length / PAGE_SIZE) - 1));
  const first = page * PAGE_SIZE;
  const shown = found.slice(first, first + PAGE_SIZE);
  const names = labels(everyone.map((replica) => replica.replica_id));
  const showJob = new Set(status.replicas.map((replica) => replica.job)).size > 1;
  const wanted = shown.map((r) => drawRow(r, names.get(r.replica_id), showJob, status, start));
  for (const [id, row] of rows) {
    if (!wanted.includes(row.tr)) {
      row.tr.remove();
      rows.delete(id);
    }
  }
  const body = $("replicas");
  wanted.forEach((tr, index) => {
    if (body.children[index] !== tr) body.insertBefore(tr, body.children[index] ?? null);
  });
  drawAxis($("axis"), start, status.time);
  $("pager").hidden = !paged;
  write(
    $("shown"),
    `${first + 1} to ${first + shown.length} of ${found.length.toLocaleString()}, troubled ones first`,
  );
  $("previous").disabled = page === 0;
  $("next").disabled = first + PAGE_SIZE >= found.length;
}
