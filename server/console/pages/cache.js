// This node's page cache: its contents, the groups about to fall out of it, and its hit rates.

import { href } from "../address.js";
import { ask } from "../api.js";
import { h } from "../dom.js";
import { bytes, count, duration, percent } from "../format.js";
import {
  bootstrap,
  card,
  empty,
  groupLink,
  heading,
  notes,
  outlook,
  outlookBadge,
  tile,
  topicLink,
} from "../parts/blocks.js";
import { stripLegend, strips } from "../parts/strip.js";
import { figures, found, paged, searchBox, table } from "../parts/table.js";
import { name, text } from "../text.js";
import { isInternal } from "./topics.js";

/** @typedef {import("../api.js").CacheReport} CacheReport */

const MOST_LOGS = 500;

/** @type {import("../console.js").Opener} */
export function cache(query) {
  const topic = query.get("topic");
  return {
    title: "Cache",
    load: () => ask("cache", { topic, limit: MOST_LOGS }),
    draw: (report, { node }) => [
      heading(
        "Page cache",
        `Node ${node.node_id} only: which parts of its replicas are in memory.`,
      ),
      notes(report.notes),
      summary(report),
      h("div.grid.thirds.ragged", h("div.wide", logs(report, topic, node)), forecasts(report)),
      h(
        "div.grid.halves",
        hits("Hits by topic", "Topic", report.topics, (it) => it.topic, topicLink),
        hits("Hits by client", "Client", report.clients, (it) => it.client_id, name),
      ),
    ],
  };
}

/** @param {CacheReport} report */
function summary({ hits, ...report }) {
  const span = report.measured_seconds ? `, last ${duration(report.measured_seconds)}` : "";
  return h(
    "div.tiles",
    tile(
      `Hit rate${span}`,
      percent(hits.recent_hit_rate),
      hits.hit_rate === null ? "nothing fetched yet" : `${percent(hits.hit_rate)} since the start`,
    ),
    tile(
      "History in memory",
      duration(report.history_seconds),
      report.holds_everything ? "the cache holds everything" : "in the partition with the least",
    ),
    tile("Cached", bytes(report.resident_bytes), `of ${bytes(report.size_bytes)} on this node`),
    tile("Room to grow", bytes(report.headroom_bytes), "before old pages must go"),
  );
}

/**
 * @param {CacheReport} report
 * @param {?string} topic
 * @param {import("../api.js").NodeStatus} node
 */
function logs({ partitions, partition_count }, topic, node) {
  const filter =
    topic !== null &&
    h("a.button", { href: href("cache"), title: "Show every topic" }, text(topic), " ✕");
  if (partitions.length === 0) {
    return card(
      "Partitions",
      filter,
      topic === null
        ? empty(
            "This node holds no partitions yet",
            "Write a record, and its partition appears here.",
            `echo hello | penstock produce greetings${bootstrap(node)}`,
          )
        : empty(
            "This node holds no replica of that topic",
            "Open the console of a broker that does.",
          ),
    );
  }
  const describe = (log) =>
    [`${log.topic}-${log.partition}`, ...log.groups.map((it) => it.group)].join(" ");
  const rows = found("logs", partitions, describe).toSorted(
    (a, b) => isInternal(a.topic) - isInternal(b.topic),
  );
  return card(
    "Partitions",
    [filter, searchBox("logs", "Search topics and groups")],
    h("div.padded", stripLegend()),
    paged("logs", rows, 12, strips),
    partitions.length < partition_count &&
      h(
        "footer.detail",
        h(
          "span",
          `These are ${count(partitions.length)} of ${count(partition_count)}: `,
          "those with a group in trouble, then the largest. ",
          topic === null && [
            "Open a ",
            h("a", { href: href("topics") }, "topic"),
            " to see its own.",
          ],
        ),
      ),
  );
}

/** @param {CacheReport} report */
function forecasts({ groups }) {
  const group = (it) => [groupLink(it.group), h("div.detail", `${count(it.lag_records)} behind`)];
  const order = "At its present pace";
  const columns = [
    { title: "Group", cell: group, by: (it) => it.group },
    { title: order, cell: outlookBadge, by: (it) => outlook(it).rank, isNumber: true },
  ];
  return card(
    "Groups",
    "on the replicas read here",
    groups.length === 0
      ? empty("No group reads from this node", "A group appears once it commits an offset.")
      : table("forecasts", groups, columns, { size: 10, order }),
  );
}

/**
 * @template {import("../api.js").Hits} Row
 * @param {string} title @param {string} kind @param {Row[]} rows
 * @param {(row: Row) => string} key @param {(key: string) => Node} show
 */
function hits(title, kind, rows, key, show) {
  const columns = [
    { title: kind, cell: (it) => show(key(it)), by: key },
    figures("From cache", (it) => it.cache_bytes, bytes),
    figures("From disk", (it) => it.disk_bytes, bytes),
    figures("Hit rate", (it) => it.hit_rate, percent),
    figures("Lately", (it) => it.recent_hit_rate, percent),
  ];
  return card(
    title,
    "bytes since the start",
    rows.length === 0
      ? empty("Nothing has been fetched", "Consumers and followers are counted as they read.")
      : table(`by${kind}`, rows, columns, { size: 10, order: "From disk" }),
  );
}
