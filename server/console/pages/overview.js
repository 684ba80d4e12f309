// The cluster's health, and this node's traffic, cache and load.

import { choose, here, href } from "../address.js";
import { ask } from "../api.js";
import { h } from "../dom.js";
import { byteRate, bytes, count, duration, micros, percent, plural } from "../format.js";
import { badge, bootstrap, card, empty, meter, notes } from "../parts/blocks.js";
import { chart, roundUp, roundUpBytes } from "../parts/chart.js";
import { diskTone, problems } from "../parts/health.js";
import { stages } from "../parts/stages.js";
import { byConcern, stripLegend, strips } from "../parts/strip.js";
import { figures, table } from "../parts/table.js";
import { name, text } from "../text.js";

/**
 * @typedef {import("../api.js").NodeStatus} NodeStatus
 * @typedef {import("../rates.js").Timeline} Timeline
 */

const SPAN_MINUTES = [1, 5, 15];
const STRIPS = 5;

/** @type {import("../parts/chart.js").Chart[]} */
const CHARTS = [
  {
    title: "Throughput",
    format: byteRate,
    top: (most) => roundUpBytes(Math.max(most, 1024)),
    idle: "No traffic",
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
    title: "Latency",
    format: micros,
    top: (most) => roundUp(Math.max(most, 100)),
    idle: "No requests",
    series: [
      ["Produce p99", "produce"],
      ["Fetch p99", "fetch"],
    ].map(([label, kind]) => ({
      label,
      value: (it) => it[kind].p99,
      detail: (it) => `median ${micros(it?.[kind].p50)}`,
    })),
  },
  {
    title: "Cache hits",
    format: percent,
    top: () => 1,
    idle: "Nothing fetched",
    series: [
      {
        label: "Share of fetched bytes",
        value: (it) => it.hitRate,
        detail: (it) => `${byteRate(it?.fromDisk)} from the disk`,
      },
    ],
  },
];

/** @type {import("../console.js").Opener} */
export function overview(_, timeline) {
  return {
    title: "Overview",
    isLive: true,
    load: async () => (timeline.node.is_broker ? ask("cache", { limit: STRIPS }) : null),
    draw(report) {
      const { node } = timeline;
      const chosen = Number(here().query.get("minutes"));
      const minutes = SPAN_MINUTES.includes(chosen) ? chosen : SPAN_MINUTES[0];
      const role = node.is_broker
        ? `Traffic, cache and load of node ${node.node_id} alone`
        : `Node ${node.node_id} is only a controller`;
      const plot = (it) => chart(it, timeline, minutes * 60_000);
      return [
        h("h1.unseen", "Overview"),
        h("div.grid.thirds", health(node), h("div.wide", brokers(node))),
        h(
          "header.divider",
          h("h2", "This node"),
          h("span.muted", role),
          node.is_broker && spans(minutes),
        ),
        node.is_broker && [
          h("div.grid.thirds", CHARTS.map(plot)),
          h("div.grid.thirds", h("div.wide", cached(report, node)), stages(timeline)),
        ],
        h("div.grid.thirds", h("div.wide", shards(timeline)), disks(node)),
      ];
    },
  };
}

/** @param {number} chosen */
function spans(chosen) {
  const button = (minutes) => {
    const onclick = () => choose({ minutes });
    const props = { type: "button", "aria-pressed": String(minutes === chosen), onclick };
    return h("button", props, `${minutes} min`);
  };
  return h("div.segments", { role: "group", "aria-label": "Time span" }, SPAN_MINUTES.map(button));
}

/** @param {NodeStatus} node */
function health(node) {
  const all = problems(node);
  const tone = all[0]?.tone ?? "good";
  const verdict = { good: "Healthy", warn: "Degraded", bad: "Needs attention" }[tone];
  const up = node.brokers.filter(({ state }) => state === "up").length;
  const items = all.map(({ words }) => h("li", words));
  const allClear =
    node.partition_count > 0
      ? "Every partition has a leader and is in sync."
      : "Ready for its first topic.";
  const fact = (label, value) => h("div", h("dt", label), h("dd", value));
  return card(
    "Cluster",
    h("span.mono", { title: "Cluster id" }, text(node.cluster_id)),
    h("div.verdict", h("span.dot", { class: tone }), verdict),
    all.length > 0 ? h("ul.problems", items) : h("p.all-clear.muted", allClear),
    h(
      "dl.facts",
      fact("Brokers up", `${up} of ${node.brokers.length}`),
      fact("Controller", node.controller === null ? "none" : `Node ${node.controller}`),
      fact("Topics", count(node.topic_count)),
      fact("Partitions", count(node.partition_count)),
    ),
  );
}

/** @param {NodeStatus} node */
function brokers(node) {
  const states = { up: ["good", "Up"], stopping: ["warn", "Stopping"], down: ["bad", "Down"] };
  const identity = ({ id }) => [
    h("strong", id),
    id === node.node_id && h("span.tag", "this node"),
    id === node.controller && h("span.tag", "controller"),
  ];
  const hasRacks = node.brokers.some((it) => it.rack);
  const columns = [
    { title: "Broker", cell: identity, by: (it) => it.id },
    { title: "State", cell: (it) => badge(...states[it.state]), by: (it) => it.state },
    { title: "Address", cell: (it) => name(it.address ?? ""), isMinor: true },
    hasRacks && { title: "Rack", cell: (it) => it.rack && name(it.rack) },
    figures("Leaders", (it) => it.leader_count),
    figures("Replicas", (it) => it.replica_count),
  ];
  return card(
    "Brokers",
    "whole cluster",
    node.brokers.length === 0
      ? empty("No broker has registered", "Start a node with process.roles=broker.")
      : table("brokers", node.brokers, columns, { size: 6 }),
  );
}

/** @param {?import("../api.js").CacheReport} report @param {NodeStatus} node */
function cached(report, node) {
  if (!report) return card("Page cache", null, h("p.loading", "Looking at the cache…"));
  const logs = report.partitions.filter((log) => log.size_bytes > 0);
  if (logs.length === 0) {
    return card(
      "Page cache",
      null,
      notes(report.notes),
      empty(
        "This node holds no records yet",
        "Write some, and see here which of them are in memory.",
        `echo hello | penstock produce greetings${bootstrap(node)}`,
      ),
    );
  }
  const held = `${bytes(report.resident_bytes)} of ${bytes(report.size_bytes)} cached`;
  const history = report.holds_everything ? "all" : duration(report.history_seconds);
  return card(
    "Page cache",
    `${held} · ${history} of history`,
    notes(report.notes),
    strips(byConcern(logs)),
    h(
      "footer",
      stripLegend(),
      h("a", { href: href("cache") }, `See ${plural(report.partition_count, "partition")}`),
    ),
  );
}

/** @param {Timeline} timeline */
function shards({ node, recent }) {
  const rows = node.shards.map((shard, index) => ({ ...shard, index, load: recent?.loads[index] }));
  const load = (it) =>
    it.is_responsive
      ? h("div.gauge", meter(it.load, it.load > 0.85 && "warn"), percent(it.load))
      : badge("bad", "Not answering");
  const identity = (it) => [h("strong", it.index), h("span.tag", `CPU ${it.cpu}`)];
  const columns = [
    { title: "Shard", cell: identity, by: (it) => it.index },
    { title: "Load", cell: load, by: (it) => it.load, isDescending: true },
    figures("Connections", (it) => it.connections),
    figures("Replicas", (it) => it.replicas),
    figures("Stalls", (it) => it.stalls),
  ];
  const about = "load over the last 10 s, stalls since the start";
  return card("Shards", about, table("shards", rows, columns, { size: 16 }));
}

/** @param {NodeStatus} node */
function disks(node) {
  const disk = (dir) =>
    h(
      "li",
      name(dir.path),
      meter(1 - dir.free_bytes / dir.total_bytes, diskTone(dir)),
      h("div.detail", `${bytes(dir.free_bytes)} free of ${bytes(dir.total_bytes)}`),
    );
  return card(
    "Disk space",
    null,
    node.data_dirs.length > 0
      ? h("ul.disks", node.data_dirs.map(disk))
      : empty("No data directory can be measured", "The node's log tells why."),
  );
}
