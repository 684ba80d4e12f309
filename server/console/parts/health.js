// What is wrong with a node, its cluster or a topic, the worst first.

import { href } from "../address.js";
import { h } from "../dom.js";
import { count, percent, plural } from "../format.js";
import { text } from "../text.js";
import { badge } from "./blocks.js";

/** @typedef {{tone: "warn" | "bad", words: import("../dom.js").Child}} Problem */

/** @param {{total_bytes: number, free_bytes: number}} dir */
export function diskTone({ total_bytes, free_bytes }) {
  return free_bytes < 0.05 * total_bytes ? "bad" : free_bytes < 0.15 * total_bytes && "warn";
}

/** @param {import("../api.js").NodeStatus} node @returns {Problem[]} */
export function problems(node) {
  const all = [];
  const add = (tone, ...words) => all.push({ tone, words });
  const partitions = (tone, amount, what) => {
    const link = { href: href("topics", { "topics.sort": "Health" }) };
    if (amount > 0 && node.has_quorum)
      add(tone, h("a", link, plural(amount, "partition")), ` ${what}`);
  };
  const brokers = (state, one, many) => {
    const ids = node.brokers.filter((it) => it.state === state).map(({ id }) => id);
    if (ids.length === 1) add("warn", `Broker ${ids[0]} ${one}`);
    if (ids.length > 1) add("warn", `Brokers ${ids.join(", ")} ${many}`);
  };
  if (!node.has_quorum)
    add("bad", "No controller is active, so no partition can change its leader");
  partitions("bad", node.offline_count, "without a leader");
  partitions("bad", node.under_min_isr_count, "below the minimum ISR, refusing acks=all");
  brokers("down", "is down", "are down");
  brokers("silent", "does not answer this node", "do not answer this node");
  partitions("warn", node.under_replicated_count, "with a replica out of sync");
  const nodes = node.is_broker ? node.brokers : [...node.brokers, { ...node, id: node.node_id }];
  for (const { id, report } of nodes.filter(({ report }) => report?.is_current)) {
    const { shards, data_dirs, hung_dirs, damaged_replicas, not_ready_because } = report.facts;
    for (const [index, shard] of shards.entries()) {
      if (!shard.is_responsive) add("bad", `Shard ${index} of node ${id} does not answer`);
    }
    for (const path of hung_dirs) add("bad", text(path), ` on node ${id} hangs`);
    if (damaged_replicas > 0)
      add("bad", `Node ${id} has damage in ${plural(damaged_replicas, "replica")}`);
    for (const dir of data_dirs.filter(diskTone)) {
      const free = percent(dir.free_bytes / dir.total_bytes);
      add(
        diskTone(dir),
        `Only ${free} of the disk under `,
        text(dir.path),
        ` on node ${id} is free`,
      );
    }
    if (not_ready_because && all.length === 0)
      add("warn", `Node ${id} is not ready: `, text(not_ready_because));
  }
  return all.sort((a, b) => (b.tone === "bad") - (a.tone === "bad"));
}

/**
 * Whether the metadata about these brokers' partitions is up to date. Without a quorum it is frozen,
 * and a broker that has gone silent is about to lose its partitions.
 * @param {import("../api.js").NodeStatus} node @param {number[]} [ids] All brokers, if left out.
 */
export function isSettled({ has_quorum, brokers }, ids) {
  return (
    has_quorum && !brokers.some((it) => it.state === "silent" && (ids?.includes(it.id) ?? true))
  );
}

/** @param {import("../api.js").PartitionCounts} counts @returns {number} Higher is worse. */
export function severity(counts) {
  return (
    (counts.offline_count * 1e5 + counts.under_min_isr_count) * 1e5 + counts.under_replicated_count
  );
}

/** @param {import("../api.js").PartitionCounts} counts @param {import("../api.js").NodeStatus} node */
export function healthBadge({ offline_count, under_min_isr_count, under_replicated_count }, node) {
  if (!node.has_quorum) return badge("quiet", "Unknown");
  if (offline_count) return badge("bad", `${count(offline_count)} offline`);
  if (under_min_isr_count) return badge("bad", `${count(under_min_isr_count)} below minimum ISR`);
  if (under_replicated_count) {
    return badge("warn", `${count(under_replicated_count)} under-replicated`);
  }
  return isSettled(node) ? badge("good", "Healthy") : badge("quiet", "Unknown");
}
