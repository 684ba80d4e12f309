// Shows what clients wrote. Characters that hide, or that reorder their neighbours, are spelt out.

import { h } from "./dom.js";

const UNSEEN = /([\p{Cc}\p{Cf}\p{Zl}\p{Zp}]+)/u;
const UNSEEN_IN_BLOCK = /((?:(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}])+)/u;
/** How many characters at the end of a name are always shown. */
const KEPT_END = 10;
const NAMED = new Map([
  ["\n", "\\n"],
  ["\r", "\\r"],
  ["\t", "\\t"],
]);

/** @param {string} run */
function spell(run) {
  const code = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return [...run].map((character) => NAMED.get(character) ?? code(character)).join("");
}

/** @param {string} raw @param {RegExp} unseen */
function marked(raw, unseen) {
  return raw.split(unseen).map((run, at) => (at % 2 ? h("span.escape", spell(run)) : run));
}

/** Escapes text for a title or a label, which cannot hold elements. @param {string} raw */
export function plain(raw) {
  return raw
    .split(UNSEEN)
    .map((run, at) => (at % 2 ? spell(run) : run))
    .join("");
}

/** Shows text on one line. @param {string} raw */
export function text(raw) {
  if (raw === "") return h("span.absent", "empty");
  return h("bdi.text", marked(raw.trim() ? raw : `"${raw}"`, UNSEEN));
}

/**
 * Shows text on one line, with the whole as its tooltip. Text that does not fit loses its middle,
 * since long names often differ only at their ends.
 * @param {string} raw
 */
export function name(raw) {
  const characters = raw.trim() ? [...raw] : [];
  if (characters.length <= KEPT_END) return h("span.name", { title: plain(raw) }, text(raw));
  const parts = [characters.slice(0, -KEPT_END), characters.slice(-KEPT_END)];
  const [start, end] = parts.map((part) => h("bdi.text", marked(part.join(""), UNSEEN)));
  return h(
    "span.name.long",
    { title: plain(raw), role: "img", "aria-label": plain(raw) },
    start,
    end,
  );
}

/** Shows text with its lines and tabs kept. @param {string} raw */
export function block(raw) {
  return h("pre", { tabindex: 0 }, marked(raw, UNSEEN_IN_BLOCK));
}
