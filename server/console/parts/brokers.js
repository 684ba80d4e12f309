// The brokers side by side, and their shards and disks.

import { href } from "../address.js";
import { h } from "../dom.js";
import { UNKNOWN, byteRate, bytes, duration, micros, percent } from "../format.js";
import { name, plain } from "../text.js";
import { badge, card, empty, meter } from "./blocks.js";
import { diskTone } from "./health.js";
import { figures, table } from "./table.js";

/**
 * @typedef {import("../api.js").NodeStatus} NodeStatus
 * @typedef {{id: number, report: ?import("../api.js").NodeReport}} Reporter
 */

const STATES = {
  up: ["good", "Up"],
  stopping: ["warn", "Stopping"],
  silent: ["warn", "Not answering"],
  down: ["bad", "Down"],
  unknown: ["quiet", "Unknown"],
};

/** @param {import("../api.js").Broker} broker */
function state({ state, report }) {
  const heard =
    report?.age_seconds === null ? "no figures" : `figures ${duration(report?.age_seconds)} old`;
  const why = { title: report?.error && plain(report.error) };
  return [badge(...STATES[state]), report && !report.is_current && h("div.detail", why, heard)];
}

/** @param {NodeStatus} node */
export function brokers(node) {
  const identity = ({ id, address }) => [
    node.has_figures
      ? h("a", { href: href("", { broker: id }), "aria-label": `Broker ${id}` }, h("strong", id))
      : h("strong", id),
    id === node.node_id && h("span.tag", "this node"),
    id === node.controller && h("span.tag", "controller"),
    h("div.detail", name(address ?? "")),
  ];
  const rate = (title, of, format) =>
    node.has_figures && figures(title, ({ report }) => report?.recent && of(report.recent), format);
  const minor = (column) => column && { ...column, isMinor: true };
  const columns = [
    { title: "Broker", cell: identity, by: (it) => it.id },
    { title: "State", cell: state, by: (it) => it.state },
    node.brokers.some((it) => it.rack) &&
      minor({ title: "Rack", cell: (it) => it.rack && name(it.rack) }),
    minor(figures("Leaders", (it) => (node.has_quorum ? it.leader_count : null))),
    node.has_figures && minor(figures("Replicas", (it) => it.replica_count)),
    rate("Produced", (it) => it.produced, byteRate),
    minor(rate("Consumed", (it) => it.consumed, byteRate)),
    minor(rate("Produce p99", (it) => it.produce.p99, micros)),
    minor(rate("Cache hits", (it) => it.hit_rate, percent)),
  ];
  return card(
    "Brokers",
    node.has_figures && "traffic over the last 10 s",
    node.brokers.length === 0
      ? empty("No broker has registered", "Start a node with process.roles=broker.")
      : table("brokers", node.brokers, columns, { size: 10 }),
  );
}

/** @param {Reporter[]} nodes */
export function shards(nodes) {
  const rows = nodes
    .filter(({ report }) => report?.is_current)
    .flatMap(({ id, report }) =>
      report.facts.shards.map((shard, index) => ({ ...shard, id, index })),
    );
  const load = (it) =>
    it.is_responsive
      ? h("div.gauge", meter(it.load, it.load > 0.85 && "warn"), percent(it.load))
      : badge("bad", "Not answering");
  const identity = (it) => [h("strong", it.index), h("span.tag.minor", it.cpu === null ? "any CPU" : `CPU ${it.cpu}`)];
  const columns = [
    { title: "Node", cell: (it) => it.id, by: (it) => it.id },
    { title: "Shard", cell: identity, by: (it) => it.index },
    { title: "Load", cell: load, by: (it) => it.load, isDescending: true },
    { ...figures("Connections", (it) => it.connections), isMinor: true },
    { ...figures("Replicas", (it) => it.replicas), isMinor: true },
    figures("Stalls", (it) => it.stalls),
  ];
  return card(
    "Shards",
    "recent load, and stalls since the start",
    rows.length > 0
      ? table("shards", rows, columns, { size: 12 })
      : empty("The shards are not known", "Their node gives no figures now."),
  );
}

/** @param {Reporter[]} nodes */
export function disks(nodes) {
  const ofNode = ({ id, report }) => {
    const item = (path, ...body) =>
      h("li", h("div", name(path), h("span.tag", `node ${id}`)), body);
    if (!report?.facts) return h("li.muted", `Node ${id}: ${UNKNOWN}`);
    const age = report.is_current ? "" : `, ${duration(report.age_seconds)} ago`;
    const space = (dir) =>
      item(
        dir.path,
        meter(1 - dir.free_bytes / dir.total_bytes, report.is_current ? diskTone(dir) : "quiet"),
        h("div.detail", `${bytes(dir.free_bytes)} free of ${bytes(dir.total_bytes)}${age}`),
      );
    const hung = (path) => item(path, badge("bad", `Hangs${age}`));
    return [report.facts.hung_dirs.map(hung), report.facts.data_dirs.map(space)];
  };
  return card("Disk space", null, h("ul.disks", { tabindex: 0 }, nodes.map(ofNode)));
}
