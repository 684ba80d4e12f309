// The cluster links, with each topic's lag, and what is stuck and why.

import { ask } from "../api.js";
import { h } from "../dom.js";
import { count, duration } from "../format.js";
import { badge, bootstrap, card, empty, heading, notes, topicLink } from "../parts/blocks.js";
import { figures, table } from "../parts/table.js";
import { text } from "../text.js";

const STATES = {
  active: ["good", "Copying"],
  linked: ["good", "Copying"],
  paused: ["warn", "Paused"],
  promoted: ["quiet", "Promoted"],
  stuck: ["bad", "Stuck"],
};
const CAUSES_SHOWN = 20;

/** @param {import("../api.js").Link} link */
function causes({ topics }) {
  const lines = topics.flatMap(({ name, partitions }) =>
    partitions.filter((it) => it.problem).map((it) => `${name}-${it.partition}: ${it.problem}`),
  );
  const more = lines.length - CAUSES_SHOWN;
  return more > 0 ? [...lines.slice(0, CAUSES_SHOWN), `and ${count(more)} more`] : lines;
}

/** @param {import("../api.js").Link} link */
function linkCard(link) {
  const stateOf = (topic) => (topic.state === "linked" ? link.state : topic.state);
  return card(
    `${link.name}, from ${link.source.join(", ")}`,
    badge(...STATES[link.healthy ? link.state : "stuck"]),
    notes([...link.problems, ...causes(link)]),
    link.topics.length === 0
      ? empty("No topic is linked yet")
      : table(`link.${link.name}`, link.topics, [
          { title: "Topic", cell: (it) => topicLink(it.name), by: (it) => it.name },
          { title: "State", cell: (it) => badge(...STATES[stateOf(it)]), by: stateOf },
          { ...figures("Partitions", (it) => it.partitions.length), isMinor: true },
          figures("Lag in records", (it) => it.lag_records),
          figures("Lag in time", (it) => it.lag_seconds, duration),
        ]),
    link.notices.map((line) => h("p.muted", text(line))),
  );
}

/** @type {import("../console.js").Opener} */
export function links() {
  return {
    title: "Links",
    load: () => ask("links"),
    draw({ links: all }, { node }) {
      const command = `penstock link create old --from kafka-1:9092${bootstrap(node)}`;
      const advice = "A link copies another cluster's topics, at the same offsets:";
      return [
        heading("Links"),
        all.length > 0
          ? all.map(linkCard)
          : h("section.card", empty("There are no links", advice, command)),
      ];
    },
  };
}
