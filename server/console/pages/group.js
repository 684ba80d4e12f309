// One group: its members, its lag over time, and its committed offset in each partition.

import { href } from "../address.js";
import { ask } from "../api.js";
import { h } from "../dom.js";
import { UNKNOWN, clock, count, duration, plural } from "../format.js";
import {
  aged,
  card,
  empty,
  heading,
  notes,
  outlookBadge,
  tile,
  topicLink,
} from "../parts/blocks.js";
import { chart, picked, roundUp } from "../parts/chart.js";
import { figures, found, searchBox, table } from "../parts/table.js";
import { name, text } from "../text.js";
import { AGE_COLUMN, lagColumn, outlooks, stateBadge, trendBadge } from "./groups.js";

/** @typedef {import("../api.js").Group} Group @typedef {import("../api.js").Member} Member */

const SPAN_SECONDS = [60, 300, 900, 3600];
const LISTED_TOPICS = 3;

/** @type {import("../console.js").Opener} */
export function group(query, status) {
  const [name, cache] = [query.get("name") ?? "", outlooks(status)];
  return {
    title: name,
    load: () => (cache.load(), ask("groups", { name })),
    draw: ({ groups: [group], coordinator_error: error, age_seconds, notes: lines }, { node }) => [
      heading(
        [h("a.crumb", { href: href("groups") }, "Groups"), text(name)],
        group && aged("Offsets and lag are", age_seconds),
      ),
      notes(lines),
      error !== null &&
        h(
          "section.card",
          empty("Coordinator unreachable", [text(error), ". The console keeps asking."]),
        ),
      group
        ? [
            summary(
              error === null ? group : { ...group, state: "Unknown" },
              node.has_figures && cache.of(name),
            ),
            h("div.grid.halves", history(group), rebalance(group)),
            group.members && members(group.members),
            !group.last_seen && commits(group),
          ]
        : error === null &&
          h(
            "section.card",
            empty(
              "There is no such group",
              "It may have been deleted, or its offsets may have expired.",
            ),
          ),
    ],
  };
}

/** @param {Group} group @param {false | import("../api.js").Forecast} forecast */
function summary(group, forecast) {
  const coordinator =
    group.coordinator !== null &&
    `${group.state === "Unknown" ? "last " : ""}coordinated by broker ${group.coordinator}`;
  const meaning = group.is_share ? "records that it has yet to finish" : "records past its commits";
  return h(
    "div.tiles",
    tile(
      "Lag",
      count(group.lag_records),
      group.last_seen ? trendBadge(group) : meaning,
    ),
    tile("Lag in time", duration(group.lag_seconds), "the age of its oldest unread record"),
    tile("State", stateBadge(group), coordinator),
    forecast && tile("Cache", outlookBadge(forecast), "on the replicas that it reads"),
  );
}

/** @param {Group} group */
function history(group) {
  const samples = group.lag_history ?? [];
  const [ages, lags] = [0, 1].map((field) => samples.map((sample) => sample[field]));
  const at = picked(ages);
  const plot = {
    title: "Lag",
    ages,
    lines: [lags],
    span: SPAN_SECONDS.find((seconds) => seconds >= (ages[0] ?? 0)) ?? SPAN_SECONDS.at(-1),
    format: count,
    top: (most) => roundUp(Math.max(most, 2)),
    idle: "Not known",
  };
  const about =
    at >= 0
      ? `${count(lags[at])} at ${clock(Date.now() - 1000 * ages[at])}`
      : group.trend && trendBadge(group);
  return card("Lag over time", about, chart(plot));
}

/** @param {Group} group */
function rebalance({ members, protocol, assignor, last_rebalance }) {
  const pair = (term, value) => [h("dt", term), h("dd", value ? text(value) : UNKNOWN)];
  const cause = last_rebalance ?? (members && "It has not rebalanced");
  return card(
    "Rebalances",
    null,
    h(
      "dl.pairs",
      pair("Last cause", cause),
      pair("Protocol", protocol),
      pair("Assignor", assignor),
    ),
  );
}

/** Writes ascending numbers with each run as a range. @param {number[]} numbers */
function ranges(numbers) {
  const isInside = (number, at) => numbers[at - 1] === number - 1 && numbers[at + 1] === number + 1;
  const parts = numbers.map((number, at) => (isInside(number, at) ? "–" : number));
  return parts.join(", ").replace(/, (–, )+/g, "–");
}

/** @param {Member[]} all */
function members(all) {
  if (all.length === 0) return card("Members", null, h("p.padded.muted", "None are connected."));
  const size = (it) =>
    Object.values(it.assignment).reduce((sum, indexes) => sum + indexes.length, 0);
  const assignment = (it) => {
    const topics = Object.entries(it.assignment);
    const line = ([topic, indexes]) => h("div.wraps", topicLink(topic), ` ${ranges(indexes)}`);
    const more = topics.length - LISTED_TOPICS;
    return topics.length === 0
      ? "none"
      : [topics.slice(0, LISTED_TOPICS).map(line), more > 0 && `and ${plural(more, "topic")} more`];
  };
  const client = (it) => [name(it.client_id), h("div.detail", name(it.host))];
  const identity = (it) => [
    name(it.member_id),
    it.instance_id && h("div.detail", "instance ", name(it.instance_id)),
  ];
  const describe = (it) =>
    [it.client_id, it.host, it.member_id, it.instance_id, ...Object.keys(it.assignment)].join(" ");
  const columns = [
    { title: "Client and host", cell: client, by: (it) => it.client_id },
    { title: "Member", cell: identity, by: (it) => it.member_id, isMinor: true },
    { title: "Assignment", cell: assignment, by: size, isDescending: true },
  ];
  const rows = found("members", all, describe);
  return card(
    "Members",
    searchBox("members", "Search members"),
    table("members", rows, columns, { size: 20, key: (it) => it.member_id }),
  );
}

/** @param {Group} group */
function commits({ partitions: all, members = [], is_share }) {
  if (all.length === 0) {
    const advice = "Its lag is known from its first assignment or commit.";
    return card("Partitions", null, empty("It reads nothing yet", advice));
  }
  const [key, owners] = [(it) => `${it.topic}-${it.partition}`, new Map()];
  for (const { client_id, assignment } of members) {
    for (const [topic, indexes] of Object.entries(assignment)) {
      for (const partition of indexes) owners.set(key({ topic, partition }), client_id);
    }
  }
  const owner = (it) => (owners.has(key(it)) ? name(owners.get(key(it))) : UNKNOWN);
  const next = ({ topic, partition, committed_offset: offset }) => {
    const link = { href: href("records", { topic, partition, offset: offset ?? 0 }) };
    return h("a", { ...link, title: "The records that it reads next" }, partition);
  };
  const columns = [
    { title: "Topic", cell: (it) => topicLink(it.topic), by: (it) => it.topic },
    { title: "Partition", cell: next, by: (it) => it.partition },
    members.length > 0 && !is_share && {
      title: "Client",
      cell: owner,
      by: (it) => owners.get(key(it)) ?? "",
      isMinor: true,
    },
    { ...figures(is_share ? "Start" : "Committed", (it) => it.committed_offset), isMinor: true },
    { ...figures("End", (it) => it.end_offset), isMinor: true },
    { ...AGE_COLUMN, isMinor: true },
    lagColumn(all),
  ];
  const rows = found("commits", all, (it) => `${key(it)} ${owners.get(key(it)) ?? ""}`);
  return card(
    "Partitions",
    searchBox("commits", "Search partitions"),
    table("commits", rows, columns, { key }),
  );
}
