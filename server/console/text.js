// Shows what clients wrote. Characters that hide, or that reorder their neighbours, are spelt out.

import { h } from "./dom.js";

const UNSEEN = /([\p{Cc}\p{Cf}\p{Zl}\p{Zp}]+)/u;
const UNSEEN_IN_BLOCK = /((?:(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}])+)/u;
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

/** Shows text on one line, cut to fit, with the whole as its tooltip. @param {string} raw */
export function name(raw) {
  return h("span.name", { title: plain(raw) }, text(raw));
}

/** Shows text with its lines and tabs kept. @param {string} raw */
export function block(raw) {
  return h("pre", { tabindex: 0 }, marked(raw, UNSEEN_IN_BLOCK));
}
