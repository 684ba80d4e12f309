// One record: a line of the list, and the record's contents when the line is expanded.

import { href } from "../address.js";
import { apiUrl } from "../api.js";
import { h } from "../dom.js";
import { bytes, count, timestamp } from "../format.js";
import { block, name, text } from "../text.js";
import { badge } from "./blocks.js";

/** @typedef {import("../api.js").Field} Field */

const PREVIEW_CHARACTERS = 240;
const DEEPEST_INDENT = 16;
const TRANSACTIONS = {
  committed: ["good", "Its transaction was committed"],
  aborted: ["bad", "Its transaction was aborted, so read_committed consumers skip it"],
  open: ["warn", "Its transaction is still open"],
  unstable: [
    "warn",
    "Its transaction has ended behind an open one, so its outcome is not known yet",
  ],
};
const JSON_TOKEN = /"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s"{}[\],:]+/g;

/** Indents JSON textually, since parsing would round long numbers and drop repeated keys. */
function indented(source) {
  try {
    if (!(JSON.parse(source) instanceof Object)) return null;
  } catch {
    return null;
  }
  let depth = 0;
  const line = (change) => `\n${"  ".repeat(Math.min(DEEPEST_INDENT, (depth += change)))}`;
  return source
    .match(JSON_TOKEN)
    .map((token) => {
      if (token === "{" || token === "[") return token + line(1);
      if (token === "}" || token === "]") return line(-1) + token;
      return token === "," ? token + line(0) : token === ":" ? ": " : token;
    })
    .join("");
}

/** @param {import("../api.js").KafkaRecord} record @param {boolean} [withCommitted] */
export function transactionBadge({ transaction }, withCommitted) {
  if (!transaction || (transaction === "committed" && !withCommitted)) return null;
  const [tone, meaning] = TRANSACTIONS[transaction];
  return badge(tone, transaction, meaning);
}

/** @param {?Field} field @param {string} absence @param {(text: string) => Node} [show] */
function inline(field, absence, show = text) {
  if (!field) return h("span.absent", absence);
  const shown = field.decoded ?? field;
  return [
    field.schema && h("span.tag", field.schema.type.toLowerCase()),
    !shown.is_utf8 && h("span.tag", "binary"),
    shown.is_cut && h("span.tag", "cut"),
    show(shown.text),
  ];
}

/** @param {string} label @param {?Field} field @param {string} absence @param {string} download */
function whole(label, field, absence, download) {
  if (!field) return h("section", h("h3", label), h("span.absent", absence));
  const shown = field.decoded ?? field;
  const json = shown.is_utf8 && !shown.is_cut ? indented(shown.text) : null;
  const remarks = [
    bytes(field.size_bytes),
    field.schema
      ? `decoded by ${field.schema.type} schema ${field.schema.id}`
      : json && "JSON, indented",
    !shown.is_utf8 && "not UTF-8, so spelt with escapes",
    shown.is_cut && "only the start is shown",
  ];
  const link = h(
    "a",
    { href: download, download: true, "aria-label": `Download the ${label.toLowerCase()}` },
    "Download",
  );
  return h(
    "section",
    h("h3", label, h("span.detail", remarks.filter(Boolean).join(" · ")), link),
    field.decoding_error && h("p.failure", text(field.decoding_error)),
    shown.text ? block(json ?? shown.text) : text(""),
  );
}

/** @param {string} topic @param {import("../api.js").KafkaRecord} record @param {boolean} [isAlone] */
export function contents(topic, { partition, offset, key, value, headers, header_count }, isAlone) {
  const pair = (header) => [
    h("dt", inline(header.name, "")),
    h("dd", inline(header.value, "null")),
  ];
  const cut =
    headers.length < header_count && `the first ${headers.length} of ${count(header_count)}`;
  const place = { topic, partition, offset };
  const download = (part) => apiUrl("download", { ...place, part });
  return h(
    "div.contents",
    whole("Key", key, "null", download("key")),
    whole(
      "Value",
      value,
      "null: a tombstone, which deletes its key from a compacted topic",
      download("value"),
    ),
    header_count > 0 &&
      h(
        "section",
        h("h3", "Headers", h("span.detail", cut)),
        h("dl.pairs.mono", headers.map(pair)),
      ),
    !isAlone && h("p", h("a", { href: href("record", place) }, "Open the whole record")),
  );
}

export function recordHead() {
  return h(
    "div.record-line.record-head",
    { "aria-hidden": "true" },
    ["Partition", "Offset", "Local time", "Key", "Value", "Headers", "Size"].map((it) =>
      h("span", it),
    ),
  );
}

/**
 * @param {string} topic @param {import("../api.js").KafkaRecord} record @param {boolean} isOpen
 * @param {() => void} toggle
 */
export function recordRow(topic, record, isOpen, toggle) {
  const { partition, offset, key, value } = record;
  const label = `Partition ${partition}, offset ${offset}`;
  const preview = (raw) => text(raw.slice(0, PREVIEW_CHARACTERS));
  return h(
    "li.record",
    { "aria-label": label, "data-key": label },
    h(
      "button.record-line",
      { type: "button", "aria-expanded": String(isOpen), onclick: toggle },
      h("span.partition", partition),
      h("span.offset", offset),
      h("span.muted", timestamp(record.timestamp_ms)),
      h("span.key.mono", inline(key, "null", name)),
      h("span.value.mono", transactionBadge(record), inline(value, "tombstone", preview)),
      h("span.muted", record.header_count > 0 && count(record.header_count)),
      h("span.muted", bytes((key?.size_bytes ?? 0) + (value?.size_bytes ?? 0))),
    ),
    isOpen && contents(topic, record),
  );
}
