// One group: its committed offset and consumer lag in each partition.

import { href } from "../address.js";
import { ask } from "../api.js";
import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { card, empty, heading, notes, outlookBadge, tile, topicLink } from "../parts/blocks.js";
import { figures, found, searchBox, table } from "../parts/table.js";
import { text } from "../text.js";
import { lagColumn, stateBadge } from "./groups.js";

/** @type {import("../console.js").Opener} */
export function group(query) {
  const name = query.get("name") ?? "";
  return {
    title: name,
    load: () => ask("groups", { name }),
    draw: ({ groups: [group], notes: lines }, { node }) => [
      heading(
        [h("a.crumb", { href: href("groups") }, "Groups"), text(name)],
        "Committed offsets across the whole cluster.",
      ),
      notes(lines),
      group
        ? [summary(group, node), commits(group.partitions)]
        : h(
            "section.card",
            empty(
              "There is no such group",
              "It may have been deleted, or its offsets may have expired.",
            ),
          ),
    ],
  };
}

/** @param {import("../api.js").Group} group @param {import("../api.js").NodeStatus} node */
function summary(group, node) {
  return h(
    "div.tiles",
    tile(
      "Lag",
      count(group.lag_records),
      group.lag_records === null ? "a partition is offline" : "records past its commits",
    ),
    tile(
      "Reads",
      plural(group.partitions.length, "partition"),
      `of ${plural(group.topics.length, "topic")}`,
    ),
    tile("State", stateBadge(group), `coordinated by broker ${group.coordinator}`),
    tile("Cache here", outlookBadge(group), `on the replicas that node ${node.node_id} serves`),
  );
}

/** @param {import("../api.js").Commit[]} all */
function commits(all) {
  if (all.length === 0) {
    const advice = "Its lag is known from its first assignment or commit.";
    return card("Partitions", null, empty("It reads nothing yet", advice));
  }
  const rows = found("commits", all, (it) => `${it.topic}-${it.partition}`);
  const next = ({ topic, partition, committed_offset: offset }) =>
    h("a", { href: href("records", { topic, partition, offset: offset ?? 0 }) }, "Next to read");
  return card(
    "Partitions",
    searchBox("commits", "Search partitions"),
    table("commits", rows, [
      { title: "Topic", cell: (it) => topicLink(it.topic), by: (it) => it.topic },
      { title: "Partition", cell: (it) => it.partition, by: (it) => it.partition },
      { ...figures("Committed", (it) => it.committed_offset), isMinor: true },
      { ...figures("End", (it) => it.end_offset), isMinor: true },
      lagColumn(all),
      { title: "Records", cell: next, isNumber: true },
    ]),
  );
}
