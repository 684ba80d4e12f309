// The record browser. It reads on request, and polls only while it searches or follows.

import { go, href, redraw } from "../address.js";
import { ask } from "../api.js";
import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { bootstrap, card, empty, heading, meter, notes } from "../parts/blocks.js";
import { picker } from "../parts/picker.js";
import { recordHead, recordRow } from "../parts/record.js";
import { step } from "../parts/table.js";
import { Reading } from "../reading.js";
import { text } from "../text.js";
import { isInternal, noTopics } from "./topics.js";

/** @type {import("../console.js").Opener} */
export function records(query, _, stop) {
  const isFollowing = query.has("follow");
  /** The partitions and offsets of the records that are open. @type {Set<string>} */
  const opened = new Set();
  return {
    title: "Records",
    isStill: true,
    async load() {
      const { topics } = await ask("topics", { sizes: "false" });
      topics.sort((a, b) => isInternal(a.name) - isInternal(b.name));
      const topic = query.get("topic") ?? topics[0]?.name;
      if (topic === undefined) return { topics };
      const reading = new Reading(topic, query, redraw, stop);
      if (isFollowing) reading.follow();
      else if (reading.isSearch) reading.search();
      else await reading.step();
      return { topics, topic, reading };
    },
    draw: ({ topics, topic, reading }, { node }) => [
      heading(
        "Records",
        "Read from the partitions' leaders, the oldest at the top. No offset is committed.",
      ),
      reading
        ? [
            picker(topics, topic, query),
            notes(warnings(reading)),
            list(reading, isFollowing, opened, node),
          ]
        : h("section.card", noTopics(node)),
    ],
  };
}

/** @param {Reading} reading */
function warnings({ page, error }) {
  const offline = page?.offline_partitions ?? [];
  return [
    offline.length > 0 &&
      `These partitions cannot be read now, and are left out: ${offline.join(", ")}`,
    page && error && `Reading has stopped: ${error.message}`,
  ].filter(Boolean);
}

/** @param {Reading} reading @param {object} [where] */
function open({ chosen }, where) {
  go(
    href("records", {
      ...chosen,
      partition: chosen.partition === "all" ? null : chosen.partition,
      ...where,
    }),
  );
}

/** @param {Reading} reading */
function paging(reading) {
  const { older, newer, offsets_older, offsets_newer } = reading.page;
  const move = (label, isPossible, where) => step(label, isPossible, () => open(reading, where));
  return h(
    "div.segments",
    move("Oldest", offsets_older > 0, { offset: 0 }),
    move("Older", offsets_older > 0, { before: older }),
    move("Newer", offsets_newer > 0, { after: newer }),
    move("Newest", true, {}),
  );
}

/** @param {Reading} reading */
function progress(reading) {
  const { page, offsetsRead: read, running, isBackward } = reading;
  const total = read + (page?.offsets_left ?? 0);
  const act = (change) => () => (change(), redraw());
  const words = `Searched ${count(read)} of ${plural(total, "offset")}, the ${isBackward ? "newest" : "oldest"} first`;
  return [
    h(
      "span.progress",
      { role: "status" },
      meter(total ? read / total : 0),
      page ? words : "Searching…",
    ),
    running
      ? step(
          "Cancel",
          true,
          act(() => reading.cancel()),
        )
      : step(
          "Search on",
          read < total,
          act(() => reading.search()),
        ),
  ];
}

/**
 * @param {Reading} reading @param {boolean} isFollowing @param {Set<string>} opened
 * @param {import("../api.js").NodeStatus} node
 */
function list(reading, isFollowing, opened, node) {
  const { page, error, records, chosen, isSearch } = reading;
  if (error && !page) {
    return h("section.card", empty("These records cannot be read", text(error.message)));
  }
  const key = ({ partition, offset }) => `${partition}-${offset}`;
  const row = (record) =>
    recordRow(chosen.topic, record, opened.has(key(record)), () => {
      if (!opened.delete(key(record))) opened.add(key(record));
      redraw();
    });
  // Stopping keeps the records that are shown, by reading up to where following had got.
  const toggle = () => open(reading, isFollowing ? { before: page?.newer ?? null } : { follow: 1 });
  const follow = h(
    "button",
    { type: "button", "aria-pressed": String(isFollowing), onclick: toggle },
    "Follow",
  );
  const { start_offset: start = null, end_offset: end } = page ?? {};
  const about = isFollowing
    ? reading.offsetsSkipped > 0 &&
      `${plural(reading.offsetsSkipped, "offset")} went by too fast to show`
    : !isSearch &&
      start !== null &&
      start < end &&
      `The log has offsets ${count(start)} to ${count(end - 1)}`;
  const controls = [
    h("span", about),
    h("div.aside", !isFollowing && (isSearch ? progress(reading) : paging(reading))),
    follow,
  ];
  const body =
    records.length > 0
      ? h("div.scroll", recordHead(), h("ol.records", records.map(row)))
      : nothing(reading, isFollowing, node);
  return card("Records", controls, body);
}

/** @param {Reading} reading @param {boolean} isFollowing @param {import("../api.js").NodeStatus} node */
function nothing({ page, chosen, isSearch }, isFollowing, node) {
  if (isFollowing) return empty("Waiting for records");
  if (isSearch)
    return empty(page?.offsets_left === 0 ? "Nothing matches" : "Nothing matches so far");
  if (
    page.offsets_older + page.offsets_read + page.offsets_newer + page.offline_partitions.length >
    0
  ) {
    return empty("There are no records here", "Go to the newest.");
  }
  const [what, flag] =
    chosen.partition === "all" ? ["topic", ""] : ["partition", ` -p ${Number(chosen.partition)}`];
  return empty(
    `This ${what} is empty`,
    "Write to it:",
    `echo hello | penstock produce ${chosen.topic}${flag}${bootstrap(node)}`,
  );
}
