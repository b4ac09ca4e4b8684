// Where the memory goes: each rank's plan as a bar and in a table, what its card reports, and the snapshots on disk.

import { byId, element, fill } from "./dom.js";
import { on } from "./events.js";
import { count, facts, percent, size, UNKNOWN } from "./format.js";
import { chart, levels } from "./history.js";
import { server } from "./status.js";

// These lead, in this order. Any other part of a budget follows under its own name, and the reserve comes last.
const LEADING = ["weights", "expert_cache", "kv", "states"];
const LABELS = { kv: "KV cache" };
const COLOURS = ["#4c78e0", "#9b6fdc", "#2aa876", "#e0a030", "#3bb3cc", "#e0698a", "#a9805b", "#9bb53c", "#e07b39"];
const RESERVE_COLOUR = "#98a0ae";

const badge = (rank) => element("span.number", `${rank.index}`);
const plannedBytes = (rank) => Object.values(rank.budget).reduce((sum, bytes) => sum + bytes, 0);

/** The parts that take any memory, as { name, label, colour }. */
function partsOf(ranks) {
  const others = ranks.flatMap((rank) => Object.keys(rank.budget)).filter((name) => name !== "reserve");
  return [...new Set([...LEADING, ...others, "reserve"])]
    .map((name, place) => ({
      name,
      label: LABELS[name] ?? name[0].toUpperCase() + name.slice(1).replaceAll("_", " "),
      colour: name === "reserve" ? RESERVE_COLOUR : COLOURS[place % COLOURS.length],
    }))
    .filter(({ name }) => ranks.some((rank) => rank.budget[name]));
}

function coloured(node, colour) {
  node.style.setProperty("--colour", colour);
  return node;
}

function bar(rank, parts) {
  const segments = parts.map(({ name, colour }) => {
    const segment = coloured(element("i"), colour);
    segment.style.width = `${(100 * (rank.budget[name] ?? 0)) / (rank.card_bytes ?? plannedBytes(rank))}%`;
    return segment;
  });
  return element("div.bar", ...segments);
}

/** What the driver says of the whole card. */
function gauges(rank) {
  const { used_bytes: used, utilization, celsius, watts } = rank.gauges;
  const series = levels(({ ranks }) => ranks[rank.index]?.gauges?.used_bytes);
  const work = facts(
    utilization !== null && `${percent(utilization)} busy`,
    celsius !== null && `${celsius} °C`,
    watts !== null && `${count(watts)} W`,
  );
  return element(
    "div.gauges",
    used !== null && element("small", `${size(used)} in use`),
    used !== null && chart({ memory: series }, rank.card_bytes),
    work && element("small.work", work),
  );
}

function card(rank, parts, isOneOfSeveral) {
  const planned = size(plannedBytes(rank)) + (rank.card_bytes ? ` of ${size(rank.card_bytes)}` : "");
  const title = element("h3", isOneOfSeveral && badge(rank), rank.name, element("small", planned));
  return element("div.card", title, bar(rank, parts), rank.gauges && gauges(rank));
}

function table(ranks, parts) {
  const cells = (read) => ranks.map((rank) => element("td", read(rank) ? size(read(rank)) : UNKNOWN));
  const partRow = ({ name, label, colour }) =>
    element("tr", coloured(element("th.key", label), colour), ...cells((rank) => rank.budget[name]));
  const numbers = ranks.map((rank) => element("th", badge(rank)));
  const head = ranks.length > 1 && element("thead", element("tr", element("td"), ...numbers));
  const hostRow = element("tr", element("th", "In pinned RAM"), ...cells((rank) => rank.host_bytes));
  const foot = ranks.some((rank) => rank.host_bytes) && element("tfoot", hostRow);
  return element("div.table", element("table", head, element("tbody", ...parts.map(partRow)), foot));
}

function snapshot({ model, n_bytes: nBytes, cached_tokens: nCached, parked_at: parkedAt }) {
  const when = new Date(parkedAt).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const contents = facts(size(nBytes), `${count(nCached)} tokens cached`, when);
  return element("div.card", element("h3", model), element("small", contents));
}

function draw() {
  if (!server.status) return fill(byId("memory"));
  const { ranks, state, parked } = server.status;
  const parts = partsOf(ranks);
  const title = element("h2", "Memory plan", state === "asleep" && element("small", "handed back while asleep"));
  const cards = ranks.map((rank) => card(rank, parts, ranks.length > 1));
  byId("memory").dataset.state = state;
  fill(
    byId("memory"),
    element("section", title, ...cards),
    table(ranks, parts),
    parked.length && element("section", element("h2", "Parked on disk"), ...parked.map(snapshot)),
  );
}

on(["status"], draw);
