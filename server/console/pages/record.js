// One record, whole, at an address of its own.

import { href } from "../address.js";
import { ask } from "../api.js";
import { h } from "../dom.js";
import { timestamp } from "../format.js";
import { heading } from "../parts/blocks.js";
import { contents, transactionBadge } from "../parts/record.js";
import { text } from "../text.js";

/** @type {import("../console.js").Opener} */
export function record(query) {
  const [topic, partition, offset] = ["topic", "partition", "offset"].map(
    (name) => query.get(name) ?? "",
  );
  const title = `${topic}-${partition} at ${offset}`;
  return {
    title,
    isStill: true,
    load: () => ask("record", { topic, partition, offset }),
    draw: (found) => [
      heading(
        [h("a.crumb", { href: href("records", { topic }) }, "Records"), text(title)],
        [`Local time ${timestamp(found.timestamp_ms)} `, transactionBadge(found, true)],
        h("a.button", { href: href("records", { topic, partition, offset }) }, "Read on from here"),
      ),
      h("section.card.alone", contents(topic, found, true)),
    ],
  };
}
