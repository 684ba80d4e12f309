// A line chart over time. All charts share a cursor, moved by the pointer or the arrow keys.

import { redraw } from "../address.js";
import { h } from "../dom.js";
import { duration, length } from "../format.js";

/**
 * @typedef {object} Plot
 * @property {string} title
 * @property {number[]} ages Each point's age in seconds, the oldest first.
 * @property {(?number)[][]} lines Each line's value at each point. Null breaks the line.
 * @property {boolean[]} [gaps] The points at which some of the figures are missing.
 * @property {number} span The seconds from the left edge to the right.
 * @property {(value: ?number) => string} format
 * @property {(most: number) => number} top The top of the scale, for the highest value.
 * @property {string} idle The text to show when there is nothing to draw.
 */

const COLOURS = 6;
const [WIDTH, HEIGHT] = [1000, 100];

/** The age in seconds at which the cursor stands. @type {?number} */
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

/** @param {number} index */
export const seriesClass = (index) => `series-${index % COLOURS}`;

/** The index of the point that the cursor is at, or -1. @param {number[]} ages */
export function picked(ages) {
  const distances = ages.map((age) => Math.abs(age - cursor));
  return cursor === null ? -1 : distances.indexOf(Math.min(...distances));
}

/** @param {?number} age */
function moveCursor(age) {
  if (age === cursor) return;
  cursor = age;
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

/** @param {Plot} plot */
export function chart({ title, ages, lines, gaps = [], span, format, top, idle }) {
  const across = (age) => Math.max(0, 1 - age / span);
  const [ceiling, at] = [top(Math.max(0, ...lines.flat())), picked(ages)];
  const paths = lines.map((line, index) => {
    const runs = stretches(
      line.map((value, at) => ({
        x: (WIDTH * across(ages[at])).toFixed(1),
        y: value === null ? null : (HEIGHT * (1 - value / ceiling)).toFixed(2),
      })),
    );
    const corners = (run) => run.map(({ x, y }) => `${x},${y}`).join("L");
    const area = (run) => `M${run[0].x},${HEIGHT}L${corners(run)}V${HEIGHT}Z`;
    const tone = { class: seriesClass(index) };
    return [
      lines.length <= 2 && h("path.area", { ...tone, d: runs.map(area).join("") }),
      // The empty step draws a lone point as a dot.
      h("path.line", { ...tone, d: runs.map((run) => `M${corners(run)}h0`).join("") }),
    ];
  });
  const gap = (isGap, at) => {
    const [from, to] = [ages[at - 1] ?? span, ages[at]].map((age) =>
      (WIDTH * across(age)).toFixed(1),
    );
    return isGap ? `M${from},0H${to}V${HEIGHT}H${from}Z` : "";
  };
  const plot = h(
    "div.plot",
    {
      tabindex: 0,
      role: "img",
      "aria-label": `${title} over time. The arrow keys move through it.`,
      onpointermove({ currentTarget, clientX }) {
        const { right, width } = currentTarget.getBoundingClientRect();
        moveCursor(Math.round(((right - clientX) / width) * span));
      },
      onkeydown(event) {
        const way = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
        if (event.key === "Escape") moveCursor(null);
        if (!way || event.altKey) return;
        event.preventDefault();
        moveCursor(ages[at < 0 ? ages.length - 1 : at + way] ?? cursor);
      },
      onpointerleave: () => moveCursor(null),
      onblur: () => moveCursor(null),
    },
    h(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" },
      h("path.gap", { d: gaps.map(gap).join("") }),
      paths,
    ),
    at >= 0 && h("span.cursor", { style: { left: length(across(ages[at])) } }),
    lines.flat().every((value) => value === null) && h("span.idle", idle),
  );
  return h(
    "div.chart",
    h("div.scale", [format(ceiling), format(ceiling / 2), "0"].map(label)),
    plot,
    h("div.times", [`${duration(span)} ago`, "now"].map(label)),
  );
}

const label = (words) => h("span", words);
