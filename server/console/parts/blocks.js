// The small pieces that pages are made of.

import { href } from "../address.js";
import { h } from "../dom.js";
import { duration, length } from "../format.js";
import { name, text } from "../text.js";

/**
 * @typedef {import("../dom.js").Child} Child
 * @typedef {"good" | "warn" | "bad" | "quiet"} Tone
 */

/** @param {Child} title @param {Child} [about] @param {Child} [actions] */
export function heading(title, about, actions) {
  return h(
    "header.heading",
    h("div", h("h1", title), about && h("p.muted", about)),
    h("div.actions", actions),
  );
}

/** @param {string} title @param {Child} aside @param {...Child} body */
export function card(title, aside, ...body) {
  return h(
    "section.card",
    { "aria-label": title },
    h("header", h("h2", title), h("div.aside", aside)),
    body,
  );
}

/** @param {string} label @param {Child} value @param {Child} [detail] */
export function tile(label, value, detail) {
  return h(
    "div.tile",
    { role: "group", "aria-label": label },
    h("div.muted", label),
    h("div.figure", value),
    h("div.detail", detail),
  );
}

/** @param {Tone} tone @param {Child} label @param {string} [title] */
export function badge(tone, label, title) {
  return h("span.badge", { class: tone, title }, label);
}

/** @param {?number} share @param {Tone | false} [tone] */
export function meter(share, tone) {
  const bar = h("span", { style: { width: length(share ?? 0) } });
  return h("span.meter", { class: tone, "aria-hidden": "true" }, bar);
}

/** @param {string} what @param {Child} [advice] @param {string} [command] A next step. */
export function empty(what, advice, command) {
  return h("div.empty", h("strong", what), h("p.muted", advice), command && h("code", command));
}

/**
 * Says how old some figures are, once that is more than a refresh explains.
 * @param {string} what @param {?number} seconds
 */
export function aged(what, seconds) {
  return seconds >= 5 && `${what} as of ${duration(seconds)} ago`;
}

/**
 * Buttons of which one is pressed.
 * @template Value
 * @param {string} label @param {[Value, string][]} choices @param {Value} chosen
 * @param {(value: Value) => void} pick
 */
export function segments(label, choices, chosen, pick) {
  const button = ([value, words]) => {
    const props = { type: "button", "aria-pressed": String(value === chosen) };
    return h("button", { ...props, onclick: () => pick(value) }, words);
  };
  return h("div.segments", { role: "group", "aria-label": label }, choices.map(button));
}

/** Warnings from the node. @param {string[]} lines */
export function notes(lines) {
  const item = (line) => h("li", text(line));
  return lines.length > 0 && h("ul.notes", lines.map(item));
}

/** @param {string} topic */
export function topicLink(topic) {
  return h("a", { href: href("topic", { name: topic }) }, name(topic));
}

/** @param {string} group */
export function groupLink(group) {
  return h("a", { href: href("group", { name: group }) }, name(group));
}

/**
 * The `-b` flag that makes a command reach this cluster.
 * @param {import("../api.js").NodeStatus} node
 */
export function bootstrap({ brokers, node_id }) {
  const up = brokers.filter((broker) => broker.state === "up" && broker.address);
  const broker = up.find(({ id }) => id === node_id) ?? up[0];
  return broker ? ` -b ${broker.address}` : "";
}

/**
 * Whether a group will stay in the page cache. A higher rank is worse.
 * @param {import("../api.js").Forecast} forecast
 * @returns {{tone: Tone, words: string, rank: number}}
 */
export function outlook({ outlook, falls_out_in_seconds: seconds, is_stopped }) {
  switch (outlook) {
    case "out":
      return { tone: "bad", words: "Out of the cache", rank: 4 };
    case "falling": {
      const tone = seconds < 3600 ? "warn" : "quiet";
      return { tone, words: `Falls out in ${duration(seconds)}`, rank: 2 + 1 / (1 + seconds) };
    }
    case "unknown":
      return { tone: "quiet", words: is_stopped ? "Stopped" : "Measuring its pace", rank: 1 };
    case "safe":
      return { tone: "good", words: "Stays in the cache", rank: 0 };
    default:
      return { tone: "quiet", words: "Not known", rank: -1 };
  }
}

/** @param {import("../api.js").Forecast} forecast */
export function outlookBadge(forecast) {
  const { tone, words } = outlook(forecast);
  return badge(tone, words);
}
