// One record: a line of the list, and the record's contents when the line is expanded.

import { h } from "../dom.js";
import { bytes, count, timestamp } from "../format.js";
import { block, text } from "../text.js";

/** @typedef {import("../api.js").Field} Field */

const PREVIEW_CHARACTERS = 240;
const DEEPEST_INDENT = 16;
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

/** @param {?Field} field @param {string} absence @param {number} [most] Characters. */
function inline(field, absence, most) {
  if (!field) return h("span.absent", absence);
  return [
    !field.is_utf8 && h("span.tag", "binary"),
    field.is_cut && h("span.tag", "cut"),
    text(field.text.slice(0, most)),
  ];
}

/** @param {string} label @param {?Field} field @param {string} absence */
function whole(label, field, absence) {
  if (!field) return h("section", h("h3", label), h("span.absent", absence));
  const json = field.is_utf8 && !field.is_cut ? indented(field.text) : null;
  const remarks = [
    bytes(field.size_bytes),
    json && "JSON, indented",
    !field.is_utf8 && "not UTF-8, so spelt with escapes",
    field.is_cut && "only the start is shown; penstock consume prints it all",
  ];
  return h(
    "section",
    h("h3", label, h("span.detail", remarks.filter(Boolean).join(" · "))),
    field.text ? block(json ?? field.text) : text(""),
  );
}

/** @param {import("../api.js").KafkaRecord} record */
function contents({ key, value, headers, header_count }) {
  const pair = (header) => [
    h("dt", inline(header.name, "")),
    h("dd", inline(header.value, "null")),
  ];
  const cut =
    headers.length < header_count && `the first ${headers.length} of ${count(header_count)}`;
  return h(
    "div.contents",
    whole("Key", key, "null"),
    whole("Value", value, "null: a tombstone, which deletes its key from a compacted topic"),
    header_count > 0 &&
      h(
        "section",
        h("h3", "Headers", h("span.detail", cut)),
        h("dl.pairs.mono", headers.map(pair)),
      ),
  );
}

export function recordHead() {
  return h(
    "div.record-line.record-head",
    { "aria-hidden": "true" },
    ["Offset", "Local time", "Key", "Value", "Headers", "Size"].map((it) => h("span", it)),
  );
}

/**
 * @param {import("../api.js").KafkaRecord} record
 * @param {boolean} isOpen
 * @param {() => void} toggle
 */
export function recordRow(record, isOpen, toggle) {
  const { offset, key, value } = record;
  return h(
    "li.record",
    { "aria-label": `Offset ${offset}` },
    h(
      "button.record-line",
      { type: "button", "aria-expanded": String(isOpen), onclick: toggle },
      h("span.offset", offset),
      h("span.muted", timestamp(record.timestamp_ms)),
      h("span.key.mono", inline(key, "null", PREVIEW_CHARACTERS)),
      h("span.value.mono", inline(value, "tombstone", PREVIEW_CHARACTERS)),
      h("span.muted", record.header_count > 0 && count(record.header_count)),
      h("span.muted", bytes((key?.size_bytes ?? 0) + (value?.size_bytes ?? 0))),
    ),
    isOpen && contents(record),
  );
}
