// The form that chooses which records to read.

import { go, href } from "../address.js";
import { h } from "../dom.js";
import { timestamp } from "../format.js";
import { CONDITIONS } from "../reading.js";
import { plain } from "../text.js";

/** With more topics than this, a text field replaces the list of topics. */
const MOST_OPTIONS = 1000;

/** @param {import("../api.js").Topic[]} topics @param {string} topic @param {URLSearchParams} query */
export function picker(topics, topic, query) {
  const known = topics.find(({ name }) => name === topic);
  const onchange = ({ target }) => go(href("records", { topic: target.value }));
  const names = [...(known ? [] : [topic]), ...topics.map(({ name }) => name)];
  const option = (name) => h("option", { value: name, selected: name === topic }, plain(name));
  const field = (label, name, props) =>
    h(
      `label.${name}-field`,
      h("span.muted", label),
      h("input", {
        name,
        autocomplete: "off",
        spellcheck: "false",
        value: query.get(name) ?? "",
        ...props,
      }),
    );
  const onsubmit = (event) => {
    event.preventDefault();
    const form = Object.fromEntries(new FormData(event.target));
    const time = form.time && !form.offset.trim() ? new Date(form.time).getTime() : null;
    const conditions = Object.fromEntries(CONDITIONS.map((name) => [name, form[name] || null]));
    const [partition, offset] = [form.partition || null, form.offset.trim() || null];
    go(href("records", { topic: form.topic, partition, offset, time, ...conditions }));
  };
  const last = known && known.partition_count - 1;
  const time =
    query.get("time") &&
    timestamp(Number(query.get("time")))
      .replace(" ", "T")
      .slice(0, 19);
  return h(
    "form.picker",
    // Nothing that was typed for one topic stays for the next.
    { onsubmit, "data-form": topic },
    topics.length > MOST_OPTIONS
      ? field("Topic", "topic", { value: topic, onchange, required: true })
      : h(
          "label.topic-field",
          h("span.muted", "Topic"),
          h("select", { name: "topic", "aria-label": "Topic", onchange }, names.map(option)),
        ),
    field(last > 0 ? `Partition, 0 to ${last}` : "Partition", "partition", {
      type: "number",
      min: 0,
      placeholder: "all",
    }),
    field("From offset", "offset", {
      inputmode: "numeric",
      pattern: "\\s*\\d*\\s*",
      title: "A whole number, or nothing for the newest records",
      placeholder: "newest",
    }),
    field("Or from local time", "time", { type: "datetime-local", step: 1, value: time || "" }),
    field("Key is", "key"),
    field("Header", "header", { placeholder: "name=value" }),
    field("Contains", "text"),
    h("button.primary", { type: "submit" }, "Read"),
  );
}
