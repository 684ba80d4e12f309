// The charts of throughput, latency and cache hits: in total, of one broker, or side by side.

import { h } from "../dom.js";
import { byteRate, clock, count, micros, percent } from "../format.js";
import { card } from "./blocks.js";
import { chart, picked, roundUp, roundUpBytes, seriesClass } from "./chart.js";

/**
 * @typedef {import("../api.js").Rates} Rates
 * @typedef {{label: string, value: (rates: Rates) => ?number, detail: (rates: ?Rates) => string}} Series
 * @typedef {"total" | "each" | number} Scope The brokers' sum, each of them, or the one with this id.
 */

const latency = (label, kind) => ({
  label,
  value: (it) => it[kind].p99,
  detail: (it) => `median ${micros(it?.[kind].p50)}`,
});

/** @type {(Partial<import("./chart.js").Plot> & {series: Series[]})[]} */
const CHARTS = [
  {
    title: "Throughput",
    format: byteRate,
    top: (most) => roundUpBytes(Math.max(most, 1024)),
    idle: "No figures",
    series: [
      {
        label: "Produced",
        value: (it) => it.produced,
        detail: (it) => `${count(it?.records)} records/s`,
      },
      { label: "Consumed", value: (it) => it.consumed, detail: () => "without followers" },
    ],
  },
  {
    title: "Latency in the broker",
    format: micros,
    top: (most) => roundUp(Math.max(most, 100)),
    idle: "No requests",
    series: [latency("Produce p99", "produce"), latency("Fetch p99", "fetch")],
  },
  {
    title: "Cache hits",
    format: percent,
    top: () => 1,
    idle: "Nothing fetched",
    series: [
      {
        label: "Share of fetched bytes",
        value: (it) => it.hit_rate,
        detail: (it) => `${byteRate(it?.from_disk)} from the disk`,
      },
    ],
  },
];

/** @param {string} label @param {number} index @param {string} figure @param {string} [detail] */
function readout(label, index, figure, detail) {
  return h(
    "div.readout",
    { role: "group", "aria-label": label },
    h("div.muted", h("span.swatch", { class: seriesClass(index) }), label),
    h("div.figure", figure),
    h("div.detail", detail),
  );
}

/**
 * @param {?import("../api.js").History} history
 * @param {import("../api.js").NodeStatus} node
 * @param {Scope} scope
 */
export function trafficCharts(history, node, scope) {
  const {
    points = [],
    brokers: ids = node.brokers.map(({ id }) => id),
    minutes = 1,
  } = history ?? {};
  const ages = points.map((point) => point.age_seconds);
  const recent = (id) => node.brokers.find((broker) => broker.id === id)?.report?.recent ?? null;
  const at = points[picked(ages)];
  const shown = at ?? { total: node.recent, brokers: ids.map(recent) };
  const when = at
    ? `at ${clock(Date.now() - 1000 * (at.age_seconds + history.delay_seconds))}`
    : "last 10 s";
  const missing = (point) => (point.total ? ids.filter((_, index) => !point.brokers[index]) : []);
  const lacks = scope === "total" ? missing(shown) : [];
  const about = lacks.length
    ? `${when}, without broker${lacks.length > 1 ? "s" : ""} ${lacks.join(", ")}`
    : when;
  const gaps = points.map((point) => scope === "total" && missing(point).length > 0);
  const of = (point) =>
    (scope === "total" ? point.total : point.brokers[ids.indexOf(scope)]) ?? null;

  const together = ({ series, ...plot }) => {
    const figure = ({ value }, point) => of(point) && value(of(point));
    const readouts = series.map((it, index) =>
      readout(it.label, index, plot.format(figure(it, shown)), it.detail(of(shown))),
    );
    const lines = series.map((it) => points.map((point) => figure(it, point)));
    const drawn = chart({ ...plot, ages, lines, gaps, span: minutes * 60 });
    return card(plot.title, about, h("div.readouts", readouts), drawn);
  };
  const apart = ({ series, ...plot }) =>
    series.map(({ label, value }) => {
      const figure = (index, { brokers }) => brokers[index] && value(brokers[index]);
      const readouts = ids.map((id, index) =>
        readout(`Broker ${id}`, index, plot.format(figure(index, shown))),
      );
      const lines = ids.map((_, index) => points.map((point) => figure(index, point)));
      const drawn = chart({ ...plot, title: label, ages, lines, span: minutes * 60 });
      return card(label, about, h("div.readouts.many", readouts), drawn);
    });
  return [
    h("div.grid.thirds", CHARTS.map(scope === "each" ? apart : together)),
    gaps.includes(true) &&
      h(
        "p.detail",
        h("span.swatch.gap"),
        "A broker gave no figures then, so the totals leave it out.",
      ),
  ];
}
