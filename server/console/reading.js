// Reads a page of records forwards from an offset, or backwards from one.

import { ask } from "./api.js";

/** @typedef {import("./api.js").RecordPage} RecordPage */

const PAGE = 25;

/**
 * Offsets cannot tell whether a page is the last, since the log may end in markers.
 * @param {string} topic
 * @param {string} partition
 * @param {string} offset
 * @returns {Promise<RecordPage & {isLast: boolean}>}
 */
export async function readFrom(topic, partition, offset) {
  const page = await ask("records", { topic, partition, offset, count: PAGE + 1 });
  return { ...page, records: page.records.slice(0, PAGE), isLast: page.records.length <= PAGE };
}

/**
 * The node reads only forwards, and compaction leaves gaps between offsets. So this steps back,
 * further each time, and then bisects to the offset from which exactly a page is left.
 * @param {string} topic @param {string} partition @param {?number} before Null is the log's end.
 * @returns {Promise<RecordPage & {isFirst: boolean, isLast: boolean}>}
 */
export async function readBefore(topic, partition, before) {
  const read = (offset, count) => ask("records", { topic, partition, offset, count });
  let page = await read(before === null ? null : Math.max(0, before - PAGE), PAGE);
  const end = Math.min(before ?? Infinity, page.end_offset);
  const within = ({ records }) => records.filter(({ offset }) => offset < end);
  // At most a page, `records`, lies between `near` and `end`. More lies between `far` and `end`.
  let [near, far, records] = [
    before > end ? end : end - PAGE,
    null,
    before > end ? [] : within(page),
  ];
  while (records.length < PAGE && near > page.start_offset && (far === null || near - far > 1)) {
    const further = Math.max(page.start_offset, near - Math.max(PAGE, 3 * (end - near)));
    const from = far === null ? further : Math.floor((far + near) / 2);
    page = await read(from, PAGE + 1);
    if (within(page).length > PAGE) far = from;
    else [near, records] = [from, within(page)];
  }
  return { ...page, records, isFirst: near <= page.start_offset, isLast: end >= page.end_offset };
}
