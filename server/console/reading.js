// Reads the records that an address asks for: one page, a search in steps, or the tail.

import { ask } from "./api.js";
import { poll } from "./poll.js";

/** @typedef {import("./api.js").RecordPage} RecordPage */
/** @typedef {import("./api.js").KafkaRecord} KafkaRecord */

const PAGE = 25;
/** A search pauses once it has found this many records, or has gone on for this long. */
const SEARCH_MATCHES = 100;
const SEARCH_MS = 30_000;
const FOLLOW_EVERY_MS = 1000;
export const CONDITIONS = ["key", "header", "text"];

export class Reading {
  /** Oldest first. @type {KafkaRecord[]} */
  records = [];
  /** The latest response. @type {?RecordPage} */
  page = null;
  /** @type {?Error} */
  error = null;
  offsetsRead = 0;
  /** The offsets that following has passed over, since more arrived than a page shows. */
  offsetsSkipped = 0;
  /** Stops the search or the following that is under way. @type {?AbortController} */
  running = null;

  /**
   * @param {string} topic @param {URLSearchParams} query
   * @param {() => void} changed @param {AbortSignal} stop
   */
  constructor(topic, query, changed, stop) {
    const pick = (names) =>
      Object.fromEntries(names.map((name) => [name, query.get(name) || null]));
    this.chosen = { topic, partition: query.get("partition") || "all", ...pick(CONDITIONS) };
    this.start = pick(["offset", "time", "after", "before"]);
    this.isSearch = CONDITIONS.some((name) => query.get(name));
    this.isBackward = ["offset", "time", "after"].every((name) => !query.get(name));
    [this.changed, this.stop] = [changed, stop];
  }

  /** @param {object} where @returns {Promise<?RecordPage>} Null after an error, which is kept. */
  async #read(where) {
    try {
      const page = await ask("records", { ...this.chosen, ...where, count: PAGE });
      this.error = null;
      return page;
    } catch (error) {
      this.error = error;
      return null;
    }
  }

  /** Reads on from the last page, or else from the address's start. */
  async step() {
    const last = this.page;
    const onward = last && (this.isBackward ? { before: last.older } : { after: last.newer });
    const page = await this.#read(onward ?? this.start);
    // A search that goes on before its cancelled step has ended asks for the same page again.
    if (!page || this.page !== last) return;
    const both = [this.records, page.records];
    this.records = (this.isBackward ? both.reverse() : both).flat();
    if (this.isSearch) this.records.sort((a, b) => a.timestamp_ms - b.timestamp_ms);
    [this.page, this.offsetsRead] = [page, this.offsetsRead + page.offsets_read];
  }

  /** @param {number} everyMs @param {() => Promise<boolean>} task Returns whether to continue. */
  #repeat(everyMs, task) {
    const running = (this.running = new AbortController());
    const next = async () => {
      const goesOn = await task();
      if (!goesOn && this.running === running) this.running = null;
      if (!this.stop.aborted) this.changed();
      return goesOn;
    };
    poll(everyMs, next, AbortSignal.any([this.stop, running.signal]), 0);
  }

  search() {
    const [enough, until] = [this.records.length + SEARCH_MATCHES, Date.now() + SEARCH_MS];
    this.#repeat(0, async () => {
      await this.step();
      const hasMore = !this.error && this.page.offsets_left > 0;
      return hasMore && this.records.length < enough && Date.now() < until;
    });
  }

  follow() {
    this.#repeat(FOLLOW_EVERY_MS, async () => {
      const page = await this.#read(this.page ? { after: this.page.newer, before: "" } : {});
      if (!page) return true;
      if (this.page) this.offsetsSkipped += page.offsets_left;
      [this.page, this.records] = [page, [...this.records, ...page.records].slice(-PAGE)];
      await this.#settle(this.records.filter((it) => !page.records.includes(it)));
      return true;
    });
  }

  /** Reads again those records whose transactions had no outcome. @param {KafkaRecord[]} records */
  async #settle(records) {
    const unsettled = records.filter((it) => ["open", "unstable"].includes(it.transaction));
    for (const partition of new Set(unsettled.map((it) => it.partition))) {
      const own = unsettled.filter((it) => it.partition === partition);
      const page = await this.#read({ partition, offset: own[0].offset });
      for (const { offset, transaction } of page?.records ?? []) {
        const shown = own.find((it) => it.offset === offset);
        if (shown) shown.transaction = transaction;
      }
    }
  }

  cancel() {
    this.running?.abort();
    this.running = null;
  }
}
