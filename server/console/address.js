// The part of the URL after `#`, which holds the page and every choice made on it.

/** @typedef {Record<string, string | number | null>} Query A null value leaves its name out. */

/** @returns {{path: string, query: URLSearchParams}} */
export function here() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { path, query: new URLSearchParams(query) };
}

/** @param {string} path @param {Query} [query] */
export function href(path, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== null));
  return `#/${path}?${search}`.replace(/\?$/, "");
}

/**
 * Stores a choice that needs no new data, such as a table's order, in the URL and redraws.
 * @param {Query} changes
 */
export function choose(changes) {
  const { path, query } = here();
  history.replaceState(null, "", href(path, { ...Object.fromEntries(query), ...changes }));
  redraw();
}

export function redraw() {
  dispatchEvent(new Event("redraw"));
}

/** Opens a page, or loads it again if it is the one that is open. @param {string} target */
export function go(target) {
  if (location.hash === target) dispatchEvent(new Event("hashchange"));
  else location.hash = target;
}
