// What the rig is doing: its speed, its load, and how full its caches are.

import { byId, element, fill } from "./dom.js";
import { on } from "./events.js";
import { count, percent, size, UNKNOWN } from "./format.js";
import { chart, levels, peak, rates, WINDOW_MINUTES } from "./history.js";
import { server } from "./status.js";

const known = (value, format) => (value === null || value === undefined ? UNKNOWN : format(value));

function section(id, title, aside, ...children) {
  return Object.assign(element("section", element("h2", title, element("small", aside)), ...children), { id });
}

const headline = (figure, unit) => element("p.headline", element("b", figure), ` ${unit}`);

/** Each row is [label, figure], and the class that gives it a chart's colour if it has one. */
function figures(...rows) {
  const row = ([label, figure, colour]) =>
    element("div", element(colour ? `dt.key.${colour}` : "dt", label), element("dd", figure));
  return element("dl", ...rows.filter(Boolean).map(row));
}

function speed(status) {
  const series = rates(({ tokens }) => tokens.generated);
  const { load, speculation } = status ?? {};
  const drafts = speculation?.drafted > 0;
  return section(
    "speed",
    "Speed",
    `peak ${count(peak(series))} in ${WINDOW_MINUTES} minutes`,
    headline(known(series.at(-1).value, count), "tokens a second"),
    chart({ speed: series }, peak(series)),
    figures(
      ["Running", known(load?.running, count)],
      ["Waiting", known(load?.waiting, count)],
      drafts && ["Drafts accepted", percent(speculation.accepted / speculation.drafted)],
    ),
  );
}

function cache(status) {
  const held = levels(({ kv }) => kv.used_tokens + kv.cached_tokens);
  const { kv, tokens } = status ?? {};
  return section(
    "cache",
    "KV cache, in tokens",
    kv && `${percent(held.at(-1).value / kv.total_tokens)} full`,
    headline(known(held.at(-1).value, count), kv ? `of ${count(kv.total_tokens)}` : ""),
    chart({ kept: held, used: levels((each) => each.kv.used_tokens) }, peak(levels((each) => each.kv.total_tokens))),
    figures(
      ["In use", known(kv?.used_tokens, count), "used"],
      ["Kept for reuse", known(kv?.cached_tokens, count), "kept"],
      ["Hit rate", percent(tokens?.cached / tokens?.prompt)],
    ),
  );
}

function offload(status) {
  const series = rates((each) => each.offload?.fetched_bytes);
  return section(
    "offload",
    "Offload",
    `peak ${size(peak(series))} a second`,
    headline(known(series.at(-1).value, size), "fetched a second"),
    chart({ fetched: series }, peak(series)),
    figures(
      ["Expert hit rate", percent(status.offload.hit_rate)],
      ["Fetched in all", size(status.offload.fetched_bytes)],
    ),
  );
}

on(["status"], () => {
  const { status } = server;
  fill(byId("activity"), speed(status), cache(status), status?.offload && offload(status));
});
