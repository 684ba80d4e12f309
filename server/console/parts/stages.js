// Where the time of produce and fetch requests goes.

import { h } from "../dom.js";
import { count, percent } from "../format.js";
import { card, meter } from "./blocks.js";

/** The stage `wait` is left out: a long poll is no part of a request's duration. */
const STAGES = [
  ["queue", "Queue", "Read but not begun, being checked, or done but behind an earlier request"],
  ["cross_core", "Cross-core", "On its way to or from the shard that owns its partition"],
  ["append", "Append", "Waiting for its write, or for a segment to roll"],
  ["sync", "Sync", "Waiting for an fdatasync"],
  ["replication_wait", "Replication", "Waiting for followers"],
  ["cold_read", "Cold read", "Waiting for a read from the disk"],
  ["send", "Send", "Waiting for its socket to take the response"],
];

/**
 * @param {?import("../api.js").Rates} recent
 * @param {import("../api.js").Facts[]} facts Those of the brokers that the rates are of.
 */
export function stages(recent, facts) {
  const share = (kind, stage) => {
    const spent = (name) => new Map(recent?.[kind].stages).get(name) ?? 0;
    const total = STAGES.reduce((sum, [name]) => sum + spent(name), 0);
    return total > 0 ? spent(stage) / total : null;
  };
  const cell = (value, index) =>
    h(
      "td",
      h("div.gauge", { class: !value && "muted" }, meter(value, `series-${index}`), percent(value)),
    );
  const row = ([stage, label, title]) =>
    h(
      "tr",
      h("th", { scope: "row", title }, label),
      ["produce", "fetch"].map((kind, index) => cell(share(kind, stage), index)),
    );
  const head = ["Stage", "Produce", "Consumer fetch"].map((it) => h("th", { scope: "col" }, it));
  const total = (key) =>
    facts.length ? count(facts.reduce((sum, it) => sum + it[key], 0)) : count(null);
  return card(
    "Where request time goes",
    "last 10 s",
    h("table.stages", h("thead", h("tr", head)), h("tbody", STAGES.map(row))),
    h(
      "footer.detail",
      `Since the start: ${total("slow_requests")} slow, ${total("errors")} refused`,
    ),
  );
}
