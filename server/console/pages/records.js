// The record browser. It fetches on request, and does not poll.

import { go, href, redraw } from "../address.js";
import { HttpError, ask } from "../api.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { bootstrap, card, empty, heading } from "../parts/blocks.js";
import { recordHead, recordRow } from "../parts/record.js";
import { step } from "../parts/table.js";
import { readBefore, readFrom } from "../reading.js";
import { plain, text } from "../text.js";
import { isInternal, noTopics } from "./topics.js";

/**
 * @typedef {object} View
 * @property {import("../api.js").Topic[]} topics
 * @property {string} topic
 * @property {string} partition
 * @property {?string} offset
 * @property {HttpError | import("../api.js").RecordPage & {isFirst?: boolean, isLast: boolean}} page
 */

/** With more topics than this, a text field replaces the list of topics. */
const MOST_OPTIONS = 1000;

/** @type {import("../console.js").Opener} */
export function records(query) {
  const [partition, offset] = [query.get("partition") ?? "0", query.get("offset")];
  const before = /^\d{1,15}$/.test(query.get("before")) ? Number(query.get("before")) : null;
  /** The offsets of the records that are open. @type {Set<number>} */
  const opened = new Set();
  return {
    title: "Records",
    isStill: true,
    async load() {
      const { topics } = await ask("topics");
      topics.sort((a, b) => isInternal(a.name) - isInternal(b.name));
      const topic = query.get("topic") ?? topics[0]?.name;
      if (topics.length === 0) return { topics };
      const reading =
        offset === null ? readBefore(topic, partition, before) : readFrom(topic, partition, offset);
      const page = await reading.catch((error) => {
        if (error instanceof HttpError) return error;
        throw error;
      });
      return { topics, topic, partition, offset, page };
    },
    draw: (view, { node }) => [
      heading(
        "Records",
        "Read from the partition's leader, wherever it is. No offset is committed.",
      ),
      view.topics.length === 0
        ? h("section.card", noTopics(node))
        : [picker(view), list(view, opened, node)],
    ],
  };
}

/** @param {View} view */
function picker({ topics, topic, partition, offset }) {
  const known = topics.find(({ name }) => name === topic);
  const onchange = ({ target }) => go(href("records", { topic: target.value }));
  const names = [...(known ? [] : [topic]), ...topics.map(({ name }) => name)];
  const option = (name) => h("option", { value: name, selected: name === topic }, plain(name));
  const field = (label, input) => h("label", h("span.muted", label), input);
  const onsubmit = (event) => {
    event.preventDefault();
    const { topic, partition, offset } = Object.fromEntries(new FormData(event.target));
    go(href("records", { topic, partition, offset: offset.trim() || null }));
  };
  const last = known && known.partition_count - 1;
  return h(
    "form.picker",
    { onsubmit },
    field(
      "Topic",
      topics.length > MOST_OPTIONS
        ? h("input", { name: "topic", "aria-label": "Topic", value: topic, required: true })
        : h("select", { name: "topic", "aria-label": "Topic", onchange }, names.map(option)),
    ),
    field(
      last > 0 ? `Partition, 0 to ${last}` : "Partition",
      h("input", { name: "partition", type: "number", min: 0, required: true, value: partition }),
    ),
    field(
      "From offset",
      h("input", {
        name: "offset",
        inputmode: "numeric",
        pattern: "\\s*\\d*\\s*",
        title: "A whole number, or nothing for the newest records",
        placeholder: "newest",
        autocomplete: "off",
        value: offset ?? "",
      }),
    ),
    h("button.primary", { type: "submit" }, "Read"),
  );
}

/** @param {View} view @param {Set<number>} opened @param {import("../api.js").NodeStatus} node */
function list({ topic, partition, page }, opened, node) {
  if (page instanceof HttpError) {
    return h("section.card", empty("These records cannot be read", text(page.message)));
  }
  const { start_offset: start, end_offset: end, records } = page;
  const [first, last] = [records[0]?.offset ?? end, records.at(-1)?.offset];
  const move = (label, isPossible, where) =>
    step(label, isPossible, () => go(href("records", { topic, partition, ...where })));
  const hasOlder = first > start && !page.isFirst;
  const moves = h(
    "div.segments",
    move("Oldest", hasOlder, { offset: start }),
    move("Older", hasOlder, { before: first }),
    move("Newer", last + 1 < end && !page.isLast, { offset: last + 1 }),
    move("Newest", true, {}),
  );
  const row = (record) =>
    recordRow(record, opened.has(record.offset), () => {
      if (!opened.delete(record.offset)) opened.add(record.offset);
      redraw();
    });
  if (start === end) {
    return card(
      "No records",
      moves,
      empty(
        "This partition is empty",
        "Try another, or write to it:",
        `echo hello | penstock produce ${topic} -p ${partition}${bootstrap(node)}`,
      ),
    );
  }
  const range = h("span", `The log has offsets ${count(start)} to ${count(end - 1)}`);
  return records.length === 0
    ? card("No records", [range, moves], empty("There are no records here", "Go to the newest."))
    : card(
        `Offsets ${count(first)} to ${count(last)}`,
        [range, moves],
        h("div.scroll", recordHead(), h("ol.records", records.map(row))),
      );
}
