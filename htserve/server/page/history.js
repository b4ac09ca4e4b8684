// The last minutes of /status, and charts of them.

import { svgElement } from "./dom.js";
import { on } from "./events.js";
import { server } from "./status.js";

export const WINDOW_MINUTES = 2;
const WINDOW_MS = WINDOW_MINUTES * 60_000;
const RATE_MS = 900; // a rate is taken over at least this long, since polls may also follow each other closely
const HEIGHT = 100;

let samples = []; // { at, status }, with a null status for a failed poll

on(["status"], () => {
  const now = Date.now();
  samples = [...samples.filter(({ at }) => at > now - WINDOW_MS), { at: now, status: server.status }];
});

/** A series is [{ at, value }], with a null value wherever it is not known. */
export const levels = (read) => samples.map(({ at, status }) => ({ at, value: (status && read(status)) ?? null }));

/** The series of how fast a total grows, by the second. A restart of the server makes the total fall. */
export function rates(read) {
  const totals = levels(read);
  return totals.map(({ at, value }) => {
    const before = totals.findLast((total) => total.at <= at - RATE_MS);
    const isKnown = value !== null && before && before.value !== null && before.value <= value;
    return { at, value: isKnown ? (1000 * (value - before.value)) / (at - before.at) : null };
  });
}

export const peak = (series) => Math.max(0, ...series.map(({ value }) => value));

/** The stretches without a gap. */
function runs(series) {
  const found = [[]];
  for (const point of series) {
    if (point.value === null) found.push([]);
    else found.at(-1).push(point);
  }
  return found.filter((run) => run.length);
}

/** An area chart from 0 to `top`. Each layer is a series by the name of its CSS class, and covers those before it. */
export function chart(layers, top) {
  const now = samples.at(-1).at;
  const x = ({ at }) => at - now + WINDOW_MS;
  const y = ({ value }) => (HEIGHT * (1 - value / (top || 1))).toFixed(1);
  const shapes = Object.entries(layers).flatMap(([name, series]) =>
    runs(series).flatMap((run) => {
      const line = run.map((point) => `${x(point)},${y(point)}`).join(" ");
      const area = `${x(run[0])},${HEIGHT} ${line} ${x(run.at(-1))},${HEIGHT}`;
      return [
        svgElement("polygon", { class: name, points: area }),
        svgElement("polyline", { class: name, points: line }),
      ];
    }),
  );
  const frame = {
    class: "chart",
    viewBox: `0 0 ${WINDOW_MS} ${HEIGHT}`,
    preserveAspectRatio: "none",
    "aria-hidden": true,
  };
  return svgElement("svg", frame, ...shapes);
}
