// The cluster's health, and its brokers' traffic, cache and load.

import { go, here, href } from "../address.js";
import { ask } from "../api.js";
import { h } from "../dom.js";
import { UNKNOWN, bytes, count, plural } from "../format.js";
import { aged, bootstrap, card, empty, notes, segments } from "../parts/blocks.js";
import { brokers, disks, shards } from "../parts/brokers.js";
import { problems } from "../parts/health.js";
import { stages } from "../parts/stages.js";
import { byConcern, stripLegend, strips } from "../parts/strip.js";
import { trafficCharts } from "../parts/traffic.js";
import { text } from "../text.js";

/** @typedef {import("../api.js").NodeStatus} NodeStatus */

const SPANS = [
  [1, "1 min"],
  [5, "5 min"],
  [15, "15 min"],
  [60, "1 hour"],
];
const STRIPS = 5;

/** @type {import("../console.js").Opener} */
export function overview(query, status) {
  const minutes = SPANS.find(([it]) => String(it) === query.get("minutes"))?.[0] ?? null;
  const only = status.node.brokers.find(({ id }) => String(id) === query.get("broker"))?.id;
  const scope = only ?? (query.get("broker") === "each" ? "each" : "total");
  // The charts do not wait for the cache report, which a frozen broker can hold up.
  const cache = { report: null, error: null, isLoading: false };
  const loadCache = async () => {
    cache.isLoading = true;
    try {
      [cache.report, cache.error] = [
        await ask("cache", { broker: only ?? "all", limit: STRIPS }),
        null,
      ];
    } catch (error) {
      [cache.report, cache.error] = [null, error];
    }
    cache.isLoading = false;
  };
  return {
    title: "Overview",
    isLive: true,
    async load() {
      if (!status.node.has_figures) return null;
      if (!cache.isLoading) loadCache();
      return ask("history", { minutes });
    },
    draw: (history, { node }) => [
      h("h1.unseen", "Overview"),
      h("div.grid.thirds", health(node), h("div.wide", brokers(node))),
      node.has_figures
        ? traffic(history, node, scope, cache)
        : h(
            "section.card",
            empty("Traffic, load and disks are hidden", "They need Describe on the cluster."),
          ),
    ],
  };
}

/**
 * @param {?import("../api.js").History} history @param {NodeStatus} node
 * @param {import("../parts/traffic.js").Scope} scope
 * @param {{report: ?import("../api.js").CacheReport, error: ?Error}} cache
 */
function traffic(history, node, scope, cache) {
  const change = (changes) => go(href("", { ...Object.fromEntries(here().query), ...changes }));
  const one = node.brokers.find(({ id }) => id === scope);
  const scopes = [
    ["total", "Total"],
    ["each", "Side by side"],
    ...(one ? [[scope, `Broker ${scope}`]] : []),
  ];
  const chosen = one ? [one] : node.brokers;
  const own = one || node.is_broker ? [] : [{ id: node.node_id, report: node.report }];
  const facts = chosen.filter(({ report }) => report?.is_current).map(({ report }) => report.facts);
  const failure = ({ id, state, report }) =>
    state === "up" && report?.error ? [`Broker ${id} gives no figures: ${report.error}`] : [];
  return [
    h(
      "header.divider",
      h("h2", one ? `Broker ${scope}` : "All brokers"),
      node.brokers.length > 1 &&
        segments("Brokers", scopes, scope, (it) => change({ broker: it === "total" ? null : it })),
      segments("Time span", SPANS, history?.minutes, (minutes) => change({ minutes })),
    ),
    notes(chosen.flatMap(failure)),
    trafficCharts(history, node, scope),
    h(
      "div.grid.thirds",
      h("div.wide", cached(cache, node)),
      stages(one ? one.report?.recent : node.recent, facts),
    ),
    h("div.grid.thirds", h("div.wide", shards(chosen)), disks([...chosen, ...own])),
  ];
}

/** @param {NodeStatus} node */
function health(node) {
  const all = problems(node);
  const tone = all[0]?.tone ?? "good";
  const verdicts = { good: "Healthy", warn: "Degraded", bad: "Needs attention" };
  const up = node.brokers.filter(({ state }) => state === "up").length;
  const items = all.map(({ words }) => h("li", words));
  const allClear =
    node.partition_count > 0
      ? `Every partition${node.user ? " that you may see" : ""} has a leader and is in sync.`
      : node.user
        ? "There are no topics that you may see."
        : "Ready for its first topic.";
  const fact = (label, value) => h("div", h("dt", label), h("dd", value));
  return card(
    "Cluster",
    h("span.mono", { title: "Cluster id" }, text(node.cluster_id)),
    h(
      "div.verdict",
      h("span.dot", { class: tone }),
      node.has_quorum ? verdicts[tone] : "No quorum",
    ),
    all.length > 0 ? h("ul.problems", items) : h("p.all-clear.muted", allClear),
    h(
      "dl.facts",
      fact("Brokers up", `${up} of ${node.brokers.length}`),
      fact("Controller", node.controller === null ? UNKNOWN : `Node ${node.controller}`),
      fact("Topics", count(node.topic_count)),
      fact("Partitions", count(node.partition_count)),
    ),
  );
}

/** @param {{report: ?import("../api.js").CacheReport, error: ?Error}} cache @param {NodeStatus} node */
function cached({ report, error }, node) {
  if (error)
    return card("Page cache", null, empty("The page cache is not known", text(error.message)));
  if (!report) return card("Page cache", null, h("p.loading", "Looking at the cache…"));
  const logs = report.partitions.filter((log) => log.size_bytes > 0);
  if (logs.length === 0) {
    return card(
      "Page cache",
      null,
      notes(report.notes),
      empty(
        "There are no records yet",
        "Write some, and see here which of them are in memory.",
        `echo hello | penstock produce greetings${bootstrap(node)}`,
      ),
    );
  }
  const held = `${bytes(report.resident_bytes)} of ${bytes(report.size_bytes)} cached, counting every replica`;
  return card(
    "Page cache",
    [held, aged(",", report.age_seconds)].filter(Boolean).join(""),
    notes(report.notes),
    strips(byConcern(logs)),
    h(
      "footer",
      stripLegend(),
      h("a", { href: href("cache") }, `See ${plural(report.partition_count, "replica")}`),
    ),
  );
}
