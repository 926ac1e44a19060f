// Whatever a replica chose (names, data, causes) goes in through textContent, never as markup.

const LONGEST_LABEL = 48;

export const $ = (id) => document.getElementById(id);

export function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// Leaves unchanged text alone, so that it can be selected.
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Gives `parent` one child for each item, and keeps the children that it has.
export function fill(parent, items, make, update) {
  while (parent.children.length > items.length) parent.lastChild.remove();
  items.forEach((item, index) => update(parent.children[index] ?? parent.appendChild(make()), item));
}

export function duration(seconds) {
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  if (seconds < 120) return `${seconds.toFixed(0)} s`;
  if (seconds < 7200) return `${(seconds / 60).toFixed(0)} min`;
  return `${(seconds / 3600).toFixed(1)} h`;
}

export const briefly = (seconds) => (seconds < 1 ? `${rounded(seconds * 1000)} ms` : duration(seconds));

const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const HOUR = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

export function clock(time, now) {
  const hour = HOUR.format(time * 1000);
  return now - time > 12 * 3600 ? `${DAY.format(time * 1000)} ${hour}` : hour;
}

export function drawAxis(axis, start, now) {
  const ticks = [clock(start, now), clock((start + now) / 2, now), clock(now, now)];
  fill(axis, ticks, () => element("span"), write);
}

export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

export function rounded(number, digits = 3) {
  if (number === null) return "not finite";
  const size = Math.abs(number);
  if (size && (size < 1e-3 || size >= 1e9)) return number.toExponential(digits - 1);
  return number.toLocaleString(undefined, { maximumSignificantDigits: digits });
}

// Spells out what would not show: control characters, and spaces that are not one between words.
export function visible(name) {
  const spelled = (c) => (c === " " ? "␣" : `\\u{${c.codePointAt(0).toString(16)}}`);
  return name.replace(/[\p{C}\p{Zl}\p{Zp}]|[^\S ]|^ | $| (?= )/gu, spelled) || "(no name)";
}

function sharedStart(a, b = []) {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length++;
  return length;
}

// Short labels, of which no two are alike: a long name keeps its ends, and where it differs.
export function labels(names) {
  const sorted = names.toSorted();
  const letters = sorted.map((name) => [...visible(name)]);
  const [found, taken] = [new Map(), new Set()];
  letters.forEach((own, index) => {
    const part = (from, to) => own.slice(from, to).join("");
    let label = own.join("");
    if (own.length > LONGEST_LABEL) {
      const at = Math.max(sharedStart(own, letters[index - 1]), sharedStart(own, letters[index + 1]));
      label =
        at < 20 || at >= own.length - 24
          ? `${part(0, 20)}…${part(-24)}`
          : `${part(0, 12)}…${part(at - 8, at + 8)}…${part(-12)}`;
    }
    if (taken.has(label)) label += ` (${index + 1})`;
    taken.add(label);
    found.set(sorted[index], label);
  });
  return found;
}

export async function request(path, options = {}) {
  let response;
  try {
    response = await fetch(path, { signal: AbortSignal.timeout(15000), ...options });
  } catch {
    throw new Error("the dashboard's server does not answer");
  }
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
