// Turns the node's running totals into rates, by comparing each response with an earlier one.

/**
 * @typedef {import("./api.js").NodeStatus} NodeStatus
 * @typedef {{p50: ?number, p99: ?number, stages: Map<string, number>}} Latency In microseconds.
 * @typedef {object} Rates What happened between two responses. Amounts are per second.
 * @property {?number} produced
 * @property {?number} records
 * @property {?number} consumed
 * @property {?number} fromDisk
 * @property {?number} hitRate
 * @property {Latency} produce
 * @property {Latency} fetch
 * @property {(?number)[]} loads Each shard's share of a core.
 * @typedef {{at: number, rates: ?Rates}} Point Null rates mark a break in the line.
 */

const KEPT_MS = 16 * 60_000;
const RECENT_SECONDS = 10;
const LONGEST_STEP_MS = 30_000;

/**
 * A total falls when a topic is deleted, and the rate is then not known.
 * @param {number} before @param {number} now @param {number} seconds
 */
export function rate(before, now, seconds) {
  return now >= before && seconds > 0 ? (now - before) / seconds : null;
}

/**
 * Interpolates within a bucket, as Prometheus does.
 * @param {number} share @param {number[]} counts @param {(?number)[]} bounds
 */
export function quantile(share, counts, bounds) {
  let rank = share * counts.reduce((sum, count) => sum + count, 0);
  for (const [at, count] of counts.entries()) {
    const low = bounds[at - 1] ?? 0;
    if (count > 0 && rank <= count) return low + (((bounds[at] ?? low) - low) * rank) / count;
    rank -= count;
  }
  return null;
}

/** @param {NodeStatus} before @param {NodeStatus} now @returns {Rates} */
function between(before, now) {
  const seconds = now.uptime_seconds - before.uptime_seconds;
  const total = (name) => rate(before.totals[name], now.totals[name], seconds);
  const latency = (kind) => {
    const [was, is] = [before.latency[kind], now.latency[kind]];
    const counts = is.counts.map((count, at) => count - was.counts[at]);
    const spent = Object.entries(is.stage_us).map(([name, us]) => [name, us - was.stage_us[name]]);
    const [p50, p99] = [0.5, 0.99].map((share) => quantile(share, counts, now.latency.bounds_us));
    return { p50, p99, stages: new Map(spent) };
  };
  const [cache, disk] = [total("cache_bytes"), total("disk_bytes")];
  return {
    produced: total("produced_bytes"),
    records: total("produced_records"),
    consumed: total("consumed_bytes"),
    fromDisk: disk,
    hitRate: cache !== null && disk !== null && cache + disk > 0 ? cache / (cache + disk) : null,
    produce: latency("produce"),
    fetch: latency("fetch"),
    loads: now.shards.map((it, at) =>
      rate(before.shards[at]?.cpu_seconds, it.cpu_seconds, seconds),
    ),
  };
}

/** The history of the node's status, as this tab has seen it. */
export class Timeline {
  /** The latest response. @type {?NodeStatus} */
  node = null;
  /** When the latest response arrived. */
  at = 0;
  /** @type {Point[]} */
  points = [];
  /** The rates over the last ten seconds. @type {?Rates} */
  recent = null;
  /** The responses of the last ten seconds. @type {NodeStatus[]} */
  #run = [];

  /** @param {NodeStatus} node @param {number} at */
  add(node, at) {
    const isRestarted = node.uptime_seconds <= this.node?.uptime_seconds;
    if (isRestarted || node.node_id !== this.node?.node_id || at - this.at > LONGEST_STEP_MS) {
      this.interrupt();
    }
    const run = this.#run;
    while (node.uptime_seconds - run[1]?.uptime_seconds >= RECENT_SECONDS) run.shift();
    this.recent = run.length ? between(run[0], node) : null;
    this.points.push({ at, rates: run.length ? between(run.at(-1), node) : null });
    while (at - this.points[0].at > KEPT_MS) this.points.shift();
    run.push(node);
    [this.node, this.at] = [node, at];
  }

  /** Breaks the line, so that the next response is not compared with the last. */
  interrupt() {
    this.#run = [];
  }
}
