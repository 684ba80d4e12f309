// Every topic of the cluster, with its health and this node's share of its traffic.

import { ask } from "../api.js";
import { h } from "../dom.js";
import { byteRate, plural } from "../format.js";
import { bootstrap, card, empty, heading, topicLink } from "../parts/blocks.js";
import { healthBadge, severity } from "../parts/health.js";
import { figures, found, searchBox, table } from "../parts/table.js";
import { rate } from "../rates.js";

/** @param {string} topic */
export const isInternal = (topic) => topic.startsWith("__");

/** @param {import("../api.js").NodeStatus} node */
export function noTopics(node) {
  return empty(
    "There are no topics yet",
    "Create one with any Kafka client, or with:",
    `penstock topic create orders --partitions 6${bootstrap(node)}`,
  );
}

/** @type {import("../console.js").Opener} */
export function topics() {
  /** @type {{at: number, totals: Map<string, import("../api.js").Topic>}} */
  let last = { at: Infinity, totals: new Map() };
  return {
    title: "Topics",
    async load() {
      const { uptime_seconds: at, topics } = await ask("topics");
      const rows = topics.map((topic) => {
        const since = (total) =>
          rate(last.totals.get(topic.name)?.[total], topic[total], at - last.at);
        return { ...topic, produced: since("produced_bytes"), consumed: since("consumed_bytes") };
      });
      last = { at, totals: new Map(topics.map((topic) => [topic.name, topic])) };
      return rows.sort((a, b) => isInternal(a.name) - isInternal(b.name));
    },
    draw(rows, { node }) {
      const partitions = rows.reduce((sum, topic) => sum + topic.partition_count, 0);
      const about = node.is_broker
        ? `Every topic of the cluster. Traffic is only what passes through node ${node.node_id}.`
        : "Every topic of the cluster.";
      const title = ({ name }) => [topicLink(name), isInternal(name) && h("span.tag", "internal")];
      const matches = found("topics", rows, (it) => it.name);
      return [
        heading("Topics", about),
        card(
          `${plural(rows.length, "topic")}, ${plural(partitions, "partition")}`,
          rows.length > 0 && searchBox("topics", "Search topics"),
          rows.length === 0
            ? noTopics(node)
            : table("topics", matches, [
                { title: "Topic", cell: title, by: (it) => it.name },
                { title: "Health", cell: healthBadge, by: severity, isDescending: true },
                figures("Partitions", (it) => it.partition_count),
                figures("Replication factor", (it) => it.replication_factor),
                node.is_broker && figures("Produced here", (it) => it.produced, byteRate),
                node.is_broker && figures("Consumed here", (it) => it.consumed, byteRate),
              ]),
        ),
      ];
    },
  };
}
