"""The script of a run's page: it draws the tree a page at a time, and keeps a live page up to date."""

FOLLOW_EVERY = 1.0  # seconds

SCRIPT = (
    f'"use strict";\nconst FOLLOW_EVERY = {1000 * FOLLOW_EVERY:.0f};'
    """
const PAGE = 50;  // rows; a fleet that fits on one page starts unfolded
const PEEK = 3;  // flagged devices shown under a folded edge
const fleet = document.getElementById("fleet"), search = fleet.querySelector("input");
const view = {page: 0, order: "node", open: new Map()};
const ORDERS = {
  up: node => node.up, down: node => node.down, time: node => node.seconds,
  verdicts: node => node.asked, kept: node => -node.kept, reasons: node => node.asked * (1 - node.kept),
};
let outcomes, children, total;

function load() {
  const read = ([name, flag, up, down, seconds, counts, remark, devices]) => {
    const asked = counts.reduce((sum, count) => sum + count, 0);
    const kept = asked ? counts[0] / asked : 1, text = `${name} ${flag} ${remark}`.toLowerCase();
    return {name, flag, up, down, seconds, counts, remark, asked, kept, text, devices: devices?.map(read)};
  };
  const data = JSON.parse(document.getElementById("nodes").textContent);
  outcomes = data.outcomes;
  children = data.nodes.map(read);
  total = children.reduce((sum, node) => sum + 1 + (node.devices?.length ?? 0), 0);
}

// Strings become text nodes: nothing here is ever parsed as HTML.
function make(name, className, ...content) {
  const element = Object.assign(document.createElement(name), {className});
  element.append(...content);
  return element;
}

const grouped = count => count.toLocaleString("en");

function scaled(value, units) {
  const [factor, unit] = units.find(([factor]) => value >= 0.9995 * factor) ?? units.at(-1);
  return `${grouped(+(value / factor).toPrecision(3))} ${unit}`;
}
const size = bytes => scaled(bytes, [[1e12, "TB"], [1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]]);
const duration = seconds => seconds ? scaled(seconds, [[3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"]]) : "–";

function ordered(nodes) {
  const key = ORDERS[view.order];
  return key ? [...nodes].sort((a, b) => key(b) - key(a)) : nodes;
}

function visible() {
  const query = search.value.trim().toLowerCase(), found = node => node.text.includes(query), rows = [];
  for (const node of ordered(children)) {
    const hits = (node.devices ?? []).filter(found);
    if (!found(node) && !hits.length) continue;
    const open = view.open.get(node.name) ?? (total <= PAGE || query !== "");
    const all = ordered(hits.length ? hits : node.devices ?? []), edge = {node, open};
    const notable = view.order === "node" ? all.filter(device => device.flag) : all;
    rows.push(edge);
    for (const device of open ? all : notable.slice(0, PEEK)) rows.push({node: device, edge});
  }
  return rows;
}

function label({node, open}) {
  const name = make(node.devices ? "button" : "span", "name", node.name), parts = [name];
  name.title = node.name;
  if (node.devices) {
    name.setAttribute("aria-expanded", open);
    name.onclick = () => {
      view.open.set(node.name, !open);
      view.page = Math.floor(visible().findIndex(row => row.node === node) / PAGE);
      draw();
    };
    const flags = new Map(), count = node.devices.length;
    for (const {flag} of node.devices) if (flag) flags.set(flag, (flags.get(flag) ?? 0) + 1);
    const notes = [...flags].map(([flag, count]) => `, ${grouped(count)} ${flag}`).join("");
    parts.push(make("span", "note", `${grouped(count)} device${count === 1 ? "" : "s"}${notes}`));
  }
  if (node.flag) parts.push(make("span", `badge ${node.flag === "suspect" ? "bad" : "warn"}`, node.flag));
  return parts;
}

function line(row) {
  const {node} = row, track = make("span", "track");
  const shown = node.counts.map((count, i) => [count, outcomes[i]]).filter(([count]) => count);
  for (const [count, outcome] of shown) {
    Object.assign(track.appendChild(make("i", "")).style, {flex: `${count} 0 2px`, background: `var(--${outcome})`});
  }
  track.title = shown.map(([count, outcome]) => `${grouped(count)} ${outcome}`).join(", ");
  const kept = node.asked ? `${grouped(node.counts[0])} of ${grouped(node.asked)}` : "–";
  const cells = [size(node.up), size(node.down), duration(node.seconds), track, kept].map(c => make("td", "", c));
  const kind = node.devices ? "edge" : row.edge ? "below" : "";
  return make("tr", kind, make("td", "", ...label(row)), ...cells, make("td", "left said note", node.remark));
}

function draw() {
  const rows = visible(), last = Math.max(0, Math.ceil(rows.length / PAGE) - 1), body = fleet.querySelector("tbody");
  view.page = Math.min(view.page, last);
  const first = view.page * PAGE, shown = rows.slice(first, first + PAGE);
  const focused = body.contains(document.activeElement) && document.activeElement.title;
  body.replaceChildren(...(shown[0]?.edge ? [shown[0].edge, ...shown] : shown).map(line));
  [...body.querySelectorAll("button")].find(button => button.title === focused)?.focus({preventScroll: true});
  fleet.querySelector("output").textContent = rows.length
    ? `rows ${grouped(first + 1)}–${grouped(first + shown.length)} of ${grouped(rows.length)}`
    : total ? "nothing found" : "no nodes yet";
  fleet.querySelector("#back").disabled = view.page === 0;
  fleet.querySelector("#forth").disabled = view.page === last;
}

function change(to) {
  Object.assign(view, to);
  draw();
}

search.oninput = () => change({page: 0, open: new Map()});
fleet.querySelector("#back").onclick = () => change({page: view.page - 1});
fleet.querySelector("#forth").onclick = () => change({page: view.page + 1});
for (const head of fleet.querySelectorAll("th")) {
  head.onclick = () => {
    fleet.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
    if (ORDERS[head.dataset.key]) head.setAttribute("aria-sort", "other");
    change({page: 0, order: head.dataset.key});
  };
}

function adopt(text) {
  const parts = [...new DOMParser().parseFromString(text, "text/html").querySelector("main").children];
  const place = parts.findIndex(part => part.id === fleet.id), unfolded = document.querySelector("details")?.open;
  for (const part of [...fleet.parentNode.children]) if (part !== fleet) part.remove();
  fleet.before(...parts.slice(0, place));
  fleet.after(...parts.slice(place + 1));
  if (unfolded) document.querySelector("details")?.toggleAttribute("open", true);
  load();
  draw();
}

async function follow() {
  let version = '""';
  while (document.getElementById("lost")) {
    await new Promise(resolve => setTimeout(resolve, FOLLOW_EVERY));
    if (document.hidden) continue;
    try {
      const answer = await fetch(location.pathname, {headers: {"If-None-Match": version}, cache: "no-store"});
      document.getElementById("lost").hidden = answer.ok || answer.status === 304;
      if (answer.ok) {
        adopt(await answer.text());
        version = answer.headers.get("ETag");
      }
    } catch {
      document.getElementById("lost").hidden = false;
    }
  }
}

load();
draw();
follow();
"""
)
