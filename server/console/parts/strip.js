// A partition's log as a strip: its cached parts, and each group's position.

import { href } from "../address.js";
import { h } from "../dom.js";
import { bytes, count, duration, length, percent, plural } from "../format.js";
import { name, plain } from "../text.js";
import { outlook } from "./blocks.js";

/** @typedef {import("../api.js").Log} Log @typedef {import("../api.js").Reader} Reader */

/** Groups that are closer than this share of the strip have one label between them. */
const LABEL_SPACING = 0.3;
/** A label that is this close to an end of the strip is set inwards. */
const EDGE = 0.1;

/** @param {Reader} reader */
function describe(reader) {
  const behind = `${plural(reader.lag_records, "record")} behind`;
  return `${plain(reader.group)}: offset ${reader.offset}, ${behind}. ${outlook(reader).words}.`;
}

/** @param {Log} log */
function groupsOn(log) {
  const place = (reader) => Math.min(1, reader.position_bytes / (log.size_bytes || 1));
  const worstFirst = log.groups.toSorted((a, b) => outlook(b).rank - outlook(a).rank);
  /** @type {Reader[][]} */
  const crowds = [];
  for (const reader of worstFirst) {
    const near = crowds.find(([first]) => Math.abs(place(first) - place(reader)) < LABEL_SPACING);
    if (near) near.push(reader);
    else crowds.push([reader]);
  }
  // The worst group is drawn last, and so on top.
  const pins = worstFirst.toReversed().map((reader) =>
    h("span.pin", {
      class: outlook(reader).tone,
      title: describe(reader),
      style: { left: length(place(reader)) },
    }),
  );
  const side = (at) => (at < EDGE ? "first" : at > 1 - EDGE ? "last" : "middle");
  const labels = crowds.map(([first, ...rest]) =>
    h(
      `a.pin-label.${side(place(first))}`,
      {
        class: outlook(first).tone,
        href: href("group", { name: first.group }),
        title: [first, ...rest].slice(0, 12).map(describe).join("\n"),
        style: { left: length(place(first)) },
      },
      name(first.group),
      rest.length > 0 && h("span.more", `+${count(rest.length)}`),
    ),
  );
  return [pins, labels];
}

/** @param {Log} log */
function row(log) {
  const share = log.size_bytes > 0 ? Math.min(1, log.resident_bytes / log.size_bytes) : null;
  const cells = log.strip.map((cached) =>
    h("span", cached > 0 && h("i", { style: { opacity: (0.2 + 0.8 * cached).toFixed(2) } })),
  );
  const id = `${log.topic}-${log.partition}`;
  const isWhole = log.resident_bytes >= log.size_bytes;
  const history = isWhole ? "all of it" : `last ${duration(log.history_seconds)}`;
  return h(
    "li.log",
    { "aria-label": id, "data-key": `${id} ${log.node_id}` },
    h(
      "div.log-name",
      h("a", { href: href("topic", { name: log.topic }) }, name(id)),
      h(
        "div.detail",
        `${bytes(log.size_bytes)} · ${log.is_leader ? "leader" : "follower"} on ${log.node_id}`,
      ),
    ),
    h(
      "div.track",
      h("div.strip", { role: "img", "aria-label": `${percent(share)} cached` }, cells),
      groupsOn(log),
    ),
    h(
      "div.number",
      percent(share),
      h("div.detail", { title: "How far back the cached tail goes" }, share !== null && history),
    ),
  );
}

/** @param {Log[]} logs */
export function strips(logs) {
  return h("ul.logs", logs.map(row));
}

export function stripLegend() {
  const key = (kind, words) => h("span", h("span.swatch", { class: kind }), words);
  return h(
    "div.legend",
    key("cached", "Cached"),
    key("on-disk", "Only on disk"),
    key("reader", "Group"),
    h("span", "Oldest → newest"),
  );
}

/** Sorts first the logs that have a group in trouble. @param {Log[]} logs */
export function byConcern(logs) {
  const rank = (log) => Math.max(0, ...log.groups.map((it) => Math.floor(outlook(it).rank / 2)));
  return logs.toSorted((a, b) => rank(b) - rank(a));
}
