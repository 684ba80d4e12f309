// The brokers' page caches: their contents, the groups about to fall out of them, and hit rates.

import { href } from "../address.js";
import { ask } from "../api.js";
import { h } from "../dom.js";
import { bytes, count, duration, percent } from "../format.js";
import {
  aged,
  badge,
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
import { name, plain, text } from "../text.js";
import { isInternal } from "./topics.js";

/** @typedef {import("../api.js").CacheReport} CacheReport */

const MOST_LOGS = 500;

/** @type {import("../console.js").Opener} */
export function cache(query) {
  const [topic, broker] = [query.get("topic"), query.get("broker")];
  return {
    title: "Cache",
    load: () => ask("cache", { topic, broker: broker ?? "all", limit: MOST_LOGS }),
    draw: (report, { node }) => [
      heading(
        "Page cache",
        [
          `Which parts of the replicas on ${broker === null ? "all brokers" : `broker ${plain(broker)}`} are in memory. `,
          aged("This is", report.age_seconds),
        ],
        broker !== null && h("a.button", { href: href("cache", { topic }) }, "See all brokers"),
      ),
      notes(report.notes),
      summary(report),
      report.nodes.length > 1 && brokers(report, topic),
      tiers(report),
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
      "A consumer may lag by",
      allowedLag(report),
      report.holds_everything
        ? "every replica is wholly cached"
        : "before it reads a disk, in the worst partition",
    ),
    tile("Cached", bytes(report.resident_bytes), `of ${bytes(report.size_bytes)} in all replicas`),
    tile("Room to grow", bytes(report.headroom_bytes), "on the broker with the least"),
  );
}

/** @param {{holds_everything: ?boolean, history_seconds: ?number}} figures */
function allowedLag({ holds_everything, history_seconds }) {
  return holds_everything ? "any time" : duration(history_seconds);
}

/** @param {CacheReport} report */
function tiers({ topic_totals }) {
  const tiered = topic_totals.filter((it) => it.bucket_bytes > 0);
  const columns = [
    { title: "Topic", cell: (it) => topicLink(it.topic), by: (it) => it.topic },
    figures("Page cache", (it) => it.leader_resident_bytes, bytes),
    figures("Disk", (it) => it.leader_size_bytes, bytes),
    figures("Bucket", (it) => it.bucket_bytes, bytes),
  ];
  return (
    tiered.length > 0 &&
    card("Tiered topics", "counting each partition once", table("tiers", tiered, columns))
  );
}

/** @param {CacheReport} report @param {?string} topic */
function brokers({ nodes }, topic) {
  const identity = ({ node_id: broker, error }) => [
    h("a", { href: href("cache", { topic, broker }) }, `Broker ${broker}`),
    error && [" ", badge("bad", "No report")],
  ];
  return card(
    "Brokers",
    null,
    table("brokers", nodes, [
      { title: "Broker", cell: identity, by: (it) => it.node_id },
      figures("Cached", (it) => it.resident_bytes, bytes),
      { ...figures("Of", (it) => it.size_bytes, bytes), isMinor: true },
      { ...figures("Room to grow", (it) => it.headroom_bytes, bytes), isMinor: true },
      { title: "May lag by", cell: allowedLag, isNumber: true },
      figures("Hit rate", (it) => it.hits?.recent_hit_rate, percent),
    ]),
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
            "There are no partitions yet",
            "Write a record, and its partition appears here.",
            `echo hello | penstock produce greetings${bootstrap(node)}`,
          )
        : empty("No replica of that topic is here"),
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
    "on the replicas that they read",
    groups.length === 0
      ? empty("No group has committed here", "A group appears once it commits an offset.")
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
