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
    if (amount > 0) add(tone, h("a", link, plural(amount, "partition")), ` ${what}`);
  };
  if (node.not_ready_because) {
    add("bad", `This node is not ready, so its view may be old: ${node.not_ready_because}`);
  }
  if (node.controller === null) add("bad", "This node knows of no active controller");
  partitions("bad", node.offline_count, "without a leader");
  partitions("bad", node.under_min_isr_count, "below the minimum ISR, refusing acks=all");
  const down = node.brokers.filter(({ state }) => state === "down").map(({ id }) => id);
  if (down.length === 1) add("warn", `Broker ${down[0]} is down`);
  if (down.length > 1) add("warn", `Brokers ${down.join(", ")} are down`);
  partitions("warn", node.under_replicated_count, "with a replica out of sync");
  for (const [index, shard] of node.shards.entries()) {
    if (!shard.is_responsive) add("bad", `Shard ${index} of this node does not answer`);
  }
  for (const dir of node.data_dirs.filter(diskTone)) {
    const free = percent(dir.free_bytes / dir.total_bytes);
    add(diskTone(dir), `Only ${free} of the disk under `, text(dir.path), " is free");
  }
  return all.sort((a, b) => (b.tone === "bad") - (a.tone === "bad"));
}

/** @param {import("../api.js").PartitionCounts} counts @returns {number} Higher is worse. */
export function severity(counts) {
  return (
    (counts.offline_count * 1e5 + counts.under_min_isr_count) * 1e5 + counts.under_replicated_count
  );
}

/** @param {import("../api.js").PartitionCounts} counts */
export function healthBadge({ offline_count, under_min_isr_count, under_replicated_count }) {
  if (offline_count) return badge("bad", `${count(offline_count)} offline`);
  if (under_min_isr_count) return badge("bad", `${count(under_min_isr_count)} below minimum ISR`);
  if (under_replicated_count) {
    return badge("warn", `${count(under_replicated_count)} under-replicated`);
  }
  return badge("good", "Healthy");
}
