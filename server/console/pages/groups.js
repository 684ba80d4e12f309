// Every consumer group and share group of the cluster, with its lag.

import { ask } from "../api.js";
import { h } from "../dom.js";
import { UNKNOWN, count, duration, plural } from "../format.js";
import {
  aged,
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
import { figures, found, searchBox, table } from "../parts/table.js";
import { text } from "../text.js";

const LISTED_TOPICS = 2;

/** @param {import("../api.js").Group} group */
export function stateBadge({ state }) {
  if (state === "Unknown") return badge("bad", "Coordinator unreachable");
  const tone = state === "Stable" ? "good" : ["Empty", "Dead"].includes(state) ? "quiet" : "warn";
  return badge(tone, text(state.replace(/(?<=[a-z])[A-Z]/g, (first) => ` ${first.toLowerCase()}`)));
}

/** @param {import("../api.js").Group} group */
export function trendBadge({ trend, last_seen }) {
  const trends = {
    growing: ["warn", "Growing"],
    shrinking: ["good", "Shrinking"],
    steady: ["quiet", "Steady"],
  };
  if (last_seen)
    return `was ${count(last_seen.lag_records)}, ${duration(last_seen.age_seconds)} ago`;
  return trend ? badge(...trends[trend]) : UNKNOWN;
}

/**
 * Each group's outlook over all brokers. It is loaded beside the groups, which do not wait for it.
 * @param {import("../console.js").Status} status
 */
export function outlooks(status) {
  let [byName, isLoading] = [new Map(), false];
  return {
    of: (name) => byName.get(name) ?? {},
    async load() {
      if (isLoading || !status.node.has_figures) return;
      isLoading = true;
      const report = await ask("cache", { broker: "all", limit: 0 }).catch(() => null);
      [byName, isLoading] = [new Map(report?.groups.map((it) => [it.group, it])), false];
    },
  };
}

/** @type {import("../parts/table.js").Column<{lag_seconds: ?number}>} */
export const AGE_COLUMN = figures("Lag in time", (it) => it.lag_seconds, duration);

/**
 * A column of lags, each with a bar against the longest.
 * @param {{lag_records: ?number}[]} rows
 */
export function lagColumn(rows) {
  const longest = rows.reduce((most, row) => Math.max(most, row.lag_records), 1);
  const cell = ({ lag_records: lag }) => h("div.gauge.long", meter(lag / longest), count(lag));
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

/**
 * @param {import("../api.js").Group[]} all
 * @param {false | ((name: string) => import("../api.js").Forecast)} forecast
 */
function list(all, forecast) {
  const describe = (group) => [group.name, group.state, group.is_share ? "share" : "", ...group.topics].join(" ");
  const named = (it) => [groupLink(it.name), it.is_share && h("span.tag", "share")];
  const coordinator = (group) => `Broker ${group.coordinator}`;
  return table(
    "groups",
    found("groups", all, describe),
    [
      { title: "Group", cell: named, by: (it) => it.name },
      { title: "State", cell: stateBadge, by: (it) => it.state, isMinor: true },
      { title: "Topics", cell: topics, isMinor: true },
      { title: "Coordinator", cell: coordinator, by: (it) => it.coordinator, isMinor: true },
      forecast && {
        title: "Cache",
        cell: (it) => outlookBadge(forecast(it.name)),
        by: (it) => outlook(forecast(it.name)).rank,
        isDescending: true,
        isMinor: true,
      },
      { title: "Trend", cell: trendBadge, by: (it) => it.trend, isMinor: true },
      AGE_COLUMN,
      lagColumn(all),
    ],
    { key: (it) => it.name },
  );
}

/** @type {import("../console.js").Opener} */
export function groups(_, status) {
  const cache = outlooks(status);
  return {
    title: "Groups",
    load: () => (cache.load(), ask("groups")),
    draw: (answer, { node }) => [
      heading("Consumer groups", [
        "Lag counts from the committed offsets. ",
        aged("It is", answer.age_seconds),
      ]),
      notes(answer.notes),
      card(
        plural(answer.groups.length, "group"),
        answer.groups.length > 0 && searchBox("groups", "Search groups and topics"),
        answer.groups.length > 0
          ? list(answer.groups, node.has_figures && cache.of)
          : answer.notes.length > 0
            ? empty("The groups are not known", "Some of their coordinators cannot be reached.")
            : empty(
                node.user ? "There are no groups that you may see" : "There are no groups yet",
                "One appears when a consumer with a group.id joins or commits.",
              ),
      ),
    ],
  };
}
