// A line chart of the timeline. All charts share a cursor, moved by the pointer or the arrow keys.

import { redraw } from "../address.js";
import { h } from "../dom.js";
import { clock, duration, length } from "../format.js";
import { card } from "./blocks.js";

/**
 * @typedef {import("../rates.js").Rates} Rates
 * @typedef {object} Series
 * @property {string} label
 * @property {(rates: Rates) => ?number} value
 * @property {(rates: ?Rates) => string} [detail]
 * @typedef {object} Chart
 * @property {string} title
 * @property {Series[]} series
 * @property {(value: ?number) => string} format
 * @property {(most: number) => number} top The top of the scale, for the highest value.
 * @property {string} idle The text to show when there is nothing to draw.
 */

const [WIDTH, HEIGHT] = [1000, 100];

/** How long before the latest point the cursor stands, in milliseconds. @type {?number} */
let cursor = null;

/** Rounds up to a number that halves neatly. @param {number} value */
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

/** Rounds a size up in the binary unit that will show it. @param {number} value */
export function roundUpBytes(value) {
  const unit = 1024 ** Math.floor(Math.log2(value) / 10);
  const rounded = roundUp(value / unit);
  return unit * (rounded >= 1000 ? Math.ceil(rounded / 1024) * 1024 : rounded);
}

/** @param {?number} ageMs */
function moveCursor(ageMs) {
  if (ageMs === cursor) return;
  cursor = ageMs;
  redraw();
}

/** Splits a line into its unbroken stretches. @param {{x: number, y: ?number}[]} places */
function stretches(places) {
  const all = [[]];
  for (const place of places) {
    if (place.y === null) all.push([]);
    else all.at(-1).push(place);
  }
  return all.filter((stretch) => stretch.length > 0);
}

/** @param {Chart} chart @param {import("../rates.js").Timeline} timeline @param {number} spanMs */
export function chart({ title, series, format, top, idle }, timeline, spanMs) {
  const points = timeline.points.filter(({ at }) => timeline.at - at <= spanMs);
  const across = (at) => 1 - (timeline.at - at) / spanMs;
  const values = series.map(({ value }) => points.map(({ rates }) => rates && value(rates)));
  const ceiling = top(Math.max(0, ...values.flat()));
  const away = ({ at }) => Math.abs(timeline.at - cursor - at);
  const picked = cursor === null ? null : points.reduce((a, b) => (away(b) < away(a) ? b : a));
  const shown = picked ? picked.rates : timeline.recent;

  const lines = values.map((line, index) => {
    const runs = stretches(
      line.map((value, at) => ({
        x: (WIDTH * across(points[at].at)).toFixed(1),
        y: value === null ? null : (HEIGHT * (1 - value / ceiling)).toFixed(2),
      })),
    );
    const corners = (run) => run.map(({ x, y }) => `${x},${y}`).join("L");
    const area = (run) => `M${run[0].x},${HEIGHT}L${corners(run)}V${HEIGHT}Z`;
    const tone = { class: `series-${index}` };
    return [
      h("path.area", { ...tone, d: runs.map(area).join("") }),
      // The empty step draws a lone point as a dot.
      h("path.line", { ...tone, d: runs.map((run) => `M${corners(run)}h0`).join("") }),
    ];
  });
  const readouts = series.map(({ label, value, detail }, index) =>
    h(
      "div.readout",
      { role: "group", "aria-label": label },
      h("div.muted", h("span.swatch", { class: `series-${index}` }), label),
      h("div.figure", format(shown && value(shown))),
      h("div.detail", detail?.(shown)),
    ),
  );
  const plot = h(
    "div.plot",
    {
      tabindex: 0,
      role: "img",
      "aria-label": `${title} over time. The arrow keys move through it.`,
      onpointermove({ currentTarget, clientX }) {
        const { right, width } = currentTarget.getBoundingClientRect();
        moveCursor(Math.round(((right - clientX) / width) * (spanMs / 1000)) * 1000);
      },
      onkeydown(event) {
        const way = { ArrowLeft: 1, ArrowRight: -1 }[event.key];
        if (event.key === "Escape") moveCursor(null);
        if (!way || event.altKey) return;
        event.preventDefault();
        const oldest = timeline.at - points[0].at;
        moveCursor(Math.min(oldest, Math.max(0, (cursor ?? 0) + (way * spanMs) / 60)));
      },
      onpointerleave: () => moveCursor(null),
      onblur: () => moveCursor(null),
    },
    h("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" }, lines),
    picked && h("span.cursor", { style: { left: length(across(picked.at)) } }),
    values.flat().every((value) => value === null) &&
      h("span.idle", timeline.recent ? idle : "Measuring…"),
  );

  return card(
    title,
    picked ? `at ${clock(picked.at)}` : "last 10 s",
    h("div.readouts", readouts),
    h(
      "div.chart",
      h("div.scale", [format(ceiling), format(ceiling / 2), "0"].map(label)),
      plot,
      h("div.times", [`${duration(spanMs / 1000)} ago`, "now"].map(label)),
    ),
  );
}

const label = (words) => h("span", words);
