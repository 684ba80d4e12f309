// Every consumer group of the cluster, with its lag.

import { ask } from "../api.js";
import { h } from "../dom.js";
import { UNKNOWN, count, plural } from "../format.js";
import {
  badge,
  card,
  empty,
  groupLink,
  heading,
  meter,
  notes,
  outlook,
  outlookBadge,
  topicLink,
} from "../parts/blocks.js";
import { found, searchBox, table } from "../parts/table.js";
import { text } from "../text.js";

const LISTED_TOPICS = 2;

/** @param {import("../api.js").Group} group */
export function stateBadge({ state }) {
  const tone = state === "Stable" ? "good" : ["Empty", "Dead"].includes(state) ? "quiet" : "warn";
  return badge(tone, text(state.replace(/(?<=[a-z])[A-Z]/g, (first) => ` ${first.toLowerCase()}`)));
}

/**
 * A column of lags, each with a bar against the longest.
 * @param {{lag_records: ?number}[]} rows
 */
export function lagColumn(rows) {
  const longest = rows.reduce((most, row) => Math.max(most, row.lag_records), 1);
  const cell = ({ lag_records: lag }) =>
    h(
      "div.gauge.long",
      { title: lag === null && "A partition is offline" },
      meter(lag / longest),
      count(lag),
    );
  return { title: "Lag in records", isNumber: true, by: (row) => row.lag_records, cell };
}

/** @param {import("../api.js").Group} group */
function topics({ topics }) {
  const more = topics.length - LISTED_TOPICS;
  return [
    topics.slice(0, LISTED_TOPICS).map((topic, at) => [at > 0 && ", ", topicLink(topic)]),
    more > 0 && h("span.tag", `+${count(more)}`),
    topics.length === 0 && UNKNOWN,
  ];
}

/** @param {import("../api.js").Group[]} all */
function list(all) {
  const describe = (group) => [group.name, group.state, ...group.topics].join(" ");
  const coordinator = (group) => `Broker ${group.coordinator}`;
  return table("groups", found("groups", all, describe), [
    { title: "Group", cell: (it) => groupLink(it.name), by: (it) => it.name },
    { title: "State", cell: stateBadge, by: (it) => it.state, isMinor: true },
    { title: "Topics", cell: topics, isMinor: true },
    { title: "Coordinator", cell: coordinator, by: (it) => it.coordinator, isMinor: true },
    { title: "Cache here", cell: outlookBadge, by: (it) => outlook(it).rank, isDescending: true },
    lagColumn(all),
  ]);
}

/** @type {import("../console.js").Opener} */
export function groups() {
  return {
    title: "Groups",
    load: () => ask("groups"),
    draw: (answer, { node }) => [
      heading(
        "Consumer groups",
        `Lag across the cluster, by committed offsets. “Cache here” is node ${node.node_id}'s.`,
      ),
      notes(answer.notes),
      card(
        plural(answer.groups.length, "group"),
        answer.groups.length > 0 && searchBox("groups", "Search groups and topics"),
        answer.groups.length === 0
          ? empty(
              "There are no groups yet",
              "One appears when a consumer with a group.id joins or commits.",
            )
          : list(answer.groups),
      ),
    ],
  };
}
