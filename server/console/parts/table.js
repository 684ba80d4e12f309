// Long lists: searched, sorted, and drawn one page at a time. The choices live in the URL.

import { choose, here } from "../address.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { empty } from "./blocks.js";

/** @typedef {import("../dom.js").Child} Child */

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {(row: Row) => Child} cell
 * @property {(row: Row) => string | number | null} [by] The sort key, if the column is sortable.
 * @property {boolean} [isNumber] The column is aligned to the right.
 * @property {boolean} [isMinor] The column is hidden on a narrow screen.
 * @property {boolean} [isDescending] The column sorts the largest first. Defaults to `isNumber`.
 */

const collator = new Intl.Collator("en", { numeric: true });

/** @param {string} id Names the list in the URL. @param {string} label */
export function searchBox(id, label) {
  return h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    spellcheck: "false",
    value: here().query.get(`${id}.find`) ?? "",
    oninput: ({ target }) => choose({ [`${id}.find`]: target.value || null, [`${id}.page`]: null }),
  });
}

/**
 * The rows that have every word of the list's search box.
 * @template Row @param {string} id @param {Row[]} rows @param {(row: Row) => string} describe
 */
export function found(id, rows, describe) {
  const words = here().query.get(`${id}.find`)?.toLowerCase().match(/\S+/g);
  if (!words) return rows;
  return rows.filter((row) => {
    const description = describe(row).toLowerCase();
    return words.every((word) => description.includes(word));
  });
}

/**
 * A button that keeps the focus when it becomes disabled.
 * @param {string} label @param {boolean} isPossible @param {() => void} onclick
 */
export function step(label, isPossible, onclick) {
  const state = isPossible ? { onclick } : { "aria-disabled": "true" };
  return h("button", { type: "button", ...state }, label);
}

/**
 * @template Row
 * @param {string} id @param {Row[]} rows @param {number} size @param {(page: Row[]) => Child} draw
 */
export function paged(id, rows, size, draw) {
  if (rows.length === 0) return empty("Nothing matches", "Try a shorter search.");
  const pages = Math.ceil(rows.length / size);
  const page = Math.min(pages, Math.max(1, parseInt(here().query.get(`${id}.page`), 10) || 1));
  const [start, end] = [(page - 1) * size, Math.min(page * size, rows.length)];
  const turn = (label, to) => step(label, to !== page, () => choose({ [`${id}.page`]: to }));
  return [
    draw(rows.slice(start, end)),
    pages > 1 &&
      h(
        "footer.pager",
        h("span.muted", `${count(start + 1)}–${count(end)} of ${count(rows.length)}`),
        pages > 2 && turn("First", 1),
        turn("Previous", Math.max(1, page - 1)),
        turn("Next", Math.min(pages, page + 1)),
        pages > 2 && turn("Last", pages),
      ),
  ];
}

/**
 * @template Row
 * @param {string} id
 * @param {Row[]} rows
 * @param {(Column<Row> | false)[]} wanted
 * @param {{size?: number, order?: string, key?: (row: Row) => string | number}} [options] The order
 *   is a column's title. The key lets the focus follow a row whose links read like other rows'.
 */
export function table(id, rows, wanted, { size = 50, order, key } = {}) {
  const [columns, { query }] = [wanted.filter(Boolean), here()];
  const chosen = query.get(`${id}.sort`) ?? order;
  const sorted = columns.find((column) => column.by && column.title === chosen);
  const isReversed = query.has(`${id}.reverse`);
  const isDescending = Boolean(sorted?.isDescending ?? sorted?.isNumber) !== isReversed;
  const head = (column) => {
    const onclick = () =>
      choose({
        [`${id}.sort`]: column.title,
        [`${id}.reverse`]: column === sorted && !isReversed ? 1 : null,
        [`${id}.page`]: null,
      });
    const sort = column === sorted && (isDescending ? "descending" : "ascending");
    return h(
      spec("th", column),
      { scope: "col", "aria-sort": sort },
      column.by ? h("button", { type: "button", onclick }, column.title) : column.title,
    );
  };
  const cells = (row) => columns.map((column) => h(spec("td", column), column.cell(row)));
  const line = (row) => h("tr", { "data-key": key?.(row) }, cells(row));
  return paged(id, sorted ? sort(rows, sorted.by, isDescending) : rows, size, (page) =>
    h("div.scroll", h("table", h("thead", h("tr", columns.map(head))), h("tbody", page.map(line)))),
  );
}

/** @param {string} tag @param {Column<any>} column */
function spec(tag, { isNumber, isMinor }) {
  return [tag, isNumber && "number", isMinor && "minor"].filter(Boolean).join(".");
}

/** Sorts rows. An unknown key counts as the smallest. */
function sort(rows, by, isDescending) {
  const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b);
  const keyed = rows.map((row) => [by(row) ?? -Number.MAX_VALUE, row]);
  keyed.sort(([a], [b]) => (isDescending ? compare(b, a) : compare(a, b)));
  return keyed.map(([, row]) => row);
}

/**
 * A column of figures.
 * @template Row
 * @param {string} title @param {(row: Row) => ?number} by
 * @param {(value: ?number) => string} format
 * @returns {Column<Row>}
 */
export function figures(title, by, format = count) {
  return { title, by, isNumber: true, cell: (row) => format(by(row)) };
}
