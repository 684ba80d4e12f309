// One topic: each partition's leader and replicas, and the topic's own settings.

import { href } from "../address.js";
import { ask } from "../api.js";
import { h } from "../dom.js";
import { UNKNOWN, bytes, count, plural } from "../format.js";
import { aged, badge, card, heading, tile } from "../parts/blocks.js";
import { isSettled } from "../parts/health.js";
import { figures, found, searchBox, table } from "../parts/table.js";
import { text } from "../text.js";

/** @typedef {import("../api.js").Partition} Partition */

/** A partition's states, from best to worst. */
const STATES = [
  ["good", "In sync"],
  ["quiet", "Unknown"],
  ["warn", "Under-replicated"],
  ["bad", "Below minimum ISR"],
  ["bad", "Offline"],
];

/**
 * @param {Partition} partition @param {import("../api.js").NodeStatus} node
 * @returns {number} An index of `STATES`.
 */
function stateOf({ leader, replicas, adding, isr, min_isr }, node) {
  if (!isSettled(node, isr)) return 1;
  if (leader === null) return 4;
  if (isr.length < min_isr) return 3;
  return isr.length < replicas.length - adding.length ? 2 : 0;
}

/** @param {Partition} partition */
function replicas({ replicas, isr, leader }) {
  return replicas.map((id) => {
    const role = id === leader ? "leader" : isr.includes(id) ? "in-sync" : "out-of-sync";
    return h("span.replica", { class: role, title: `Broker ${id}: ${role}` }, id);
  });
}

/** @param {Partition[]} partitions @param {(partition: Partition) => number} state */
function summary(partitions, state) {
  const led = new Map();
  for (const { leader } of partitions)
    if (leader !== null) led.set(leader, (led.get(leader) ?? 0) + 1);
  const [fewest, most] = [Math.min(...led.values()), Math.max(...led.values())];
  const spread = `${fewest < most ? `${count(fewest)} to ` : ""}${plural(most, "partition")} each`;
  const [unknown, ailing] = [(it) => state(it) === 1, (it) => state(it) > 1].map(
    (test) => partitions.filter(test).length,
  );
  const size = partitions.reduce((sum, it) => sum + (it.size_bytes ?? NaN), 0);
  const least = (of) => partitions.reduce((low, it) => Math.min(low, of(it)), Infinity);
  return h(
    "div.tiles",
    tile(
      "Partitions",
      count(partitions.length),
      ailing
        ? `${count(ailing)} not in sync`
        : unknown
          ? `${count(unknown)} unknown`
          : "all in sync",
    ),
    tile("Size", bytes(size), "counting each partition once"),
    tile(
      "Replication factor",
      count(least((it) => it.replicas.length)),
      `acks=all needs ${count(least((it) => it.min_isr))} in sync`,
    ),
    tile("Led by", plural(led.size, "broker"), led.size > 1 && spread),
  );
}

/**
 * @param {Partition[]} all @param {(partition: Partition) => number} state
 * @param {false | ((partition: number) => string)} browse
 */
function list(all, state, browse) {
  const rows = found("partitions", all, (it) => `${it.partition} ${STATES[state(it)][1]}`);
  const link = (it) => h("a", { href: browse(it.partition) }, "Browse");
  return card(
    "Partitions",
    searchBox("partitions", "Search by number or state"),
    table(
      "partitions",
      rows,
      [
        { title: "Partition", cell: (it) => h("strong", it.partition), by: (it) => it.partition },
        {
          title: "State",
          cell: (it) => badge(...STATES[state(it)]),
          by: state,
          isDescending: true,
        },
        {
          title: "Leader",
          cell: (it) => it.leader ?? UNKNOWN,
          by: (it) => it.leader,
          isMinor: true,
        },
        { title: "Replicas", cell: replicas },
        { title: "ISR", cell: (it) => it.isr.join(", ") || UNKNOWN, isMinor: true },
        { ...figures("Leader epoch", (it) => it.leader_epoch), isMinor: true },
        { ...figures("Start", (it) => it.start_offset), isMinor: true },
        { ...figures("End", (it) => it.end_offset), isMinor: true },
        { ...figures("Size", (it) => it.size_bytes, bytes), isMinor: true },
        browse && { title: "Records", cell: link, isNumber: true },
      ],
      { key: (it) => it.partition },
    ),
  );
}

/** @param {Record<string, string>} overrides */
function settings(overrides) {
  const rows = Object.entries(overrides).map(([key, value]) => [
    h("dt", text(key)),
    h("dd", text(String(value))),
  ]);
  return card(
    "Settings",
    "set on this topic",
    rows.length > 0
      ? h("dl.pairs.mono", rows)
      : h("p.padded.muted", "None. It follows the brokers' defaults."),
  );
}

/** @type {import("../console.js").Opener} */
export function topic(query) {
  const name = query.get("name") ?? "";
  const browse = (partition) => href("records", { topic: name, partition });
  return {
    title: name,
    load: () => ask("topic", { name }),
    draw: ({ partitions, settings: overrides, sizes_age_seconds: age }, { node }) => [
      heading(
        [h("a.crumb", { href: href("topics") }, "Topics"), text(name)],
        aged("Sizes and offsets are", age),
        [
          node.has_figures &&
            h("a.button", { href: href("cache", { topic: name }) }, "See its cache"),
          node.is_broker &&
            h("a.button", { href: href("records", { topic: name }) }, "Browse records"),
        ],
      ),
      summary(partitions, (it) => stateOf(it, node)),
      list(partitions, (it) => stateOf(it, node), node.is_broker && browse),
      overrides && settings(overrides),
    ],
  };
}
