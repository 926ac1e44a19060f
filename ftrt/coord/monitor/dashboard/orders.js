// The dialog that kills or drains one process: the one whose row was shown when it opened.

import { $, request, visible, write } from "./text.js";

let status = null;
// Its phase is "opening", "asking", "sending" or "unended": told to die, and not seen to.
let order = null;

function consequence({ verb, process }) {
  const others = status.replicas.filter((replica) => replica.process !== process);
  const act =
    verb === "Kill"
      ? "All of its ranks get SIGKILL."
      : "It finishes its step and leaves. Its launcher does not restart it.";
  if (!others.some((other) => other.up_to_date)) {
    const saved = status.checkpoint;
    const lost = `everything since ${saved ? `step ${saved.step.toLocaleString()}` : "the last checkpoint"}`;
    return verb === "Kill"
      ? `${act} No other replica is up to date: ${lost} will be lost.`
      : `${act} No other replica is up to date: without a Checkpointer, its state is lost.`;
  }
  if (others.length < status.min_replicas) {
    return `${act} The others then stop until there are ${status.min_replicas} again.`;
  }
  return `${act} The others ${verb === "Kill" ? "mend or redo the step in progress, and " : ""}go on.`;
}

function draw() {
  const isOurs = (replica) => replica.process === order.process;
  const connected = status.replicas.some(isOurs);
  let trouble = order.refusal;
  if (order.phase === "unended") {
    const row = [...status.replicas, ...status.gone].find(isOurs);
    if (row?.ended) return $("confirm").close();
    trouble =
      "It was told to die, but it has not ended: it is frozen or cut off. It dies if it wakes. " +
      "To be sure, end it on its machine.";
  } else if (!connected && order.phase !== "sending") {
    const restarted = status.replicas.some((replica) => replica.replica_id === order.id);
    trouble = restarted
      ? "That process has gone, and a new one has its name. Close this to look again."
      : "That process has gone.";
  }
  const asks = connected && order.phase === "asking";
  write($("consequence"), asks || order.phase === "opening" ? consequence(order) : "");
  write($("refusal"), trouble);
  write($("order"), order.phase === "sending" ? `${order.verb}ing…` : `${order.verb} replica`);
  write($("cancel"), asks || order.phase === "opening" ? "Cancel" : "Close");
  $("order").disabled = !asks;
  $("secret-field").hidden = !(asks && order.needsSecret);
}

export function follow(latest) {
  status = latest;
  if (order !== null) draw();
}

export async function askTo(verb, { replica_id: id, process }) {
  if ($("confirm").open) return;
  const own = (order = { verb, id, process, phase: "opening", refusal: "" });
  write($("verb"), verb);
  write($("victim"), visible(id));
  draw();
  $("confirm").showModal();
  try {
    own.needsSecret = (await request("kill")).needs_secret;
  } catch (error) {
    own.refusal = error.message;
  }
  own.phase = "asking";
  if (own !== order) return;
  draw();
  if (own.needsSecret) $("secret").focus();
}

$("order-form").onsubmit = async (event) => {
  event.preventDefault();
  if ($("order").disabled) return;
  const own = Object.assign(order, { phase: "sending", refusal: "" });
  const body = JSON.stringify({ replica_id: own.id, process: own.process, secret: $("secret").value });
  $("secret").value = "";
  draw();
  try {
    const headers = { "Content-Type": "application/json" };
    const reply = await request(own.verb.toLowerCase(), { method: "POST", headers, body });
    if (reply.ended === false) own.phase = "unended";
    else if (own === order) return $("confirm").close();
  } catch (error) {
    Object.assign(own, { phase: "asking", refusal: `Not ${own.verb.toLowerCase()}ed: ${error.message}.` });
  }
  if (own === order) draw();
};

// The second click of a double click on a row's button may land on the dialog's.
$("order").onclick = (event) => event.detail < 2;
$("cancel").onclick = () => $("confirm").close();
$("confirm").onclose = () => {
  $("secret").value = "";
  if (!$("confirm").open) order = null;
};
