// One topic: each partition's leader and replicas, and the topic's own settings.

import { href } from "../address.js";
import { ask } from "../api.js";
import { h } from "../dom.js";
import { UNKNOWN, count, plural } from "../format.js";
import { badge, card, heading, tile } from "../parts/blocks.js";
import { figures, found, searchBox, table } from "../parts/table.js";
import { text } from "../text.js";

/** @typedef {import("../api.js").Partition} Partition */

/** A partition's states, from best to worst. */
const STATES = [
  ["good", "In sync"],
  ["warn", "Under-replicated"],
  ["bad", "Below minimum ISR"],
  ["bad", "Offline"],
];

/** @param {Partition} partition @returns {number} An index of `STATES`. */
function state({ leader, replicas, adding, isr, min_isr }) {
  if (leader === null) return 3;
  return isr.length < min_isr ? 2 : Number(isr.length < replicas.length - adding.length);
}

/** @param {Partition} partition */
function replicas({ replicas, isr, leader }) {
  return replicas.map((id) => {
    const role = id === leader ? "leader" : isr.includes(id) ? "in-sync" : "out-of-sync";
    return h("span.replica", { class: role, title: `Broker ${id}: ${role}` }, id);
  });
}

/** @param {Partition[]} partitions */
function summary(partitions) {
  const led = new Map();
  for (const { leader } of partitions)
    if (leader !== null) led.set(leader, (led.get(leader) ?? 0) + 1);
  const [fewest, most] = [Math.min(...led.values()), Math.max(...led.values())];
  const spread = `${fewest < most ? `${count(fewest)} to ` : ""}${plural(most, "partition")} each`;
  const ailing = partitions.filter(state).length;
  const least = (of) => partitions.reduce((low, it) => Math.min(low, of(it)), Infinity);
  return h(
    "div.tiles",
    tile(
      "Partitions",
      count(partitions.length),
      ailing ? `${count(ailing)} not in sync` : "all in sync",
    ),
    tile("Replication factor", count(least((it) => it.replicas.length)), "replicas of each partition"),
    tile("Minimum ISR", count(least((it) => it.min_isr)), "for acks=all"),
    tile("Led by", plural(led.size, "broker"), led.size > 1 && spread),
  );
}

/** @param {Partition[]} all @param {false | ((partition: number) => string)} browse */
function list(all, browse) {
  const rows = found("partitions", all, (it) => `${it.partition} ${STATES[state(it)][1]}`);
  const link = (it) => h("a", { href: browse(it.partition) }, "Browse");
  return card(
    "Partitions",
    searchBox("partitions", "Search by number or state"),
    table("partitions", rows, [
      { title: "Partition", cell: (it) => h("strong", it.partition), by: (it) => it.partition },
      { title: "State", cell: (it) => badge(...STATES[state(it)]), by: state, isDescending: true },
      { title: "Leader", cell: (it) => it.leader ?? UNKNOWN, by: (it) => it.leader },
      { title: "Replicas", cell: replicas },
      { title: "ISR", cell: (it) => it.isr.join(", ") || UNKNOWN, isMinor: true },
      { ...figures("Leader epoch", (it) => it.leader_epoch), isMinor: true },
      browse && { title: "Records", cell: link, isNumber: true },
    ]),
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
    draw: ({ partitions, settings: overrides }, { node }) => [
      heading(
        [h("a.crumb", { href: href("topics") }, "Topics"), text(name)],
        "Leaders and replicas across the whole cluster.",
        node.is_broker && [
          h("a.button", { href: href("cache", { topic: name }) }, "See its cache"),
          h("a.button", { href: browse(0) }, "Browse records"),
        ],
      ),
      summary(partitions),
      list(partitions, node.is_broker && browse),
      settings(overrides),
    ],
  };
}
