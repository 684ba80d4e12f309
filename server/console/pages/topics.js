// Every topic of the cluster, with its health, size and traffic.

import { ask } from "../api.js";
import { h } from "../dom.js";
import { byteRate, bytes, plural } from "../format.js";
import { aged, bootstrap, card, empty, heading, topicLink } from "../parts/blocks.js";
import { healthBadge, severity } from "../parts/health.js";
import { figures, found, searchBox, table } from "../parts/table.js";

/** @param {string} topic */
export const isInternal = (topic) => topic.startsWith("__");

/** @param {import("../api.js").NodeStatus} node */
export function noTopics(node) {
  if (node.user) return empty("There are no topics that you may see");
  return empty(
    "There are no topics yet",
    "Create one with any Kafka client, or with:",
    `penstock topic create orders --partitions 6${bootstrap(node)}`,
  );
}

/** @param {import("../api.js").Topic[]} all @param {import("../api.js").NodeStatus} node */
function list(all, node) {
  const title = ({ name }) => [
    topicLink(name),
    isInternal(name) && h("span.tag.minor", "internal"),
  ];
  const minor = (column) => ({ ...column, isMinor: true });
  const rows = found("topics", all, (it) => it.name);
  return table(
    "topics",
    rows.toSorted((a, b) => isInternal(a.name) - isInternal(b.name)),
    [
      { title: "Topic", cell: title, by: (it) => it.name },
      { title: "Health", cell: (it) => healthBadge(it, node), by: severity, isDescending: true },
      minor(figures("Partitions", (it) => it.partition_count)),
      minor(figures("Replication factor", (it) => it.replication_factor)),
      node.has_figures && figures("Size", (it) => it.size_bytes, bytes),
      node.has_figures &&
        minor(figures("Produced", (it) => it.produced_bytes_per_second, byteRate)),
      node.has_figures &&
        minor(figures("Consumed", (it) => it.consumed_bytes_per_second, byteRate)),
    ],
  );
}

/** @type {import("../console.js").Opener} */
export function topics() {
  return {
    title: "Topics",
    load: () => ask("topics"),
    draw({ topics: rows, sizes_age_seconds: age }, { node }) {
      const partitions = rows.reduce((sum, topic) => sum + topic.partition_count, 0);
      const about =
        node.has_figures && "Sizes count each partition once, and traffic is that of all brokers. ";
      return [
        heading("Topics", [about, aged("The sizes are", age)]),
        card(
          `${plural(rows.length, "topic")}, ${plural(partitions, "partition")}`,
          rows.length > 0 && searchBox("topics", "Search topics"),
          rows.length === 0 ? noTopics(node) : list(rows, node),
        ),
      ];
    },
  };
}
