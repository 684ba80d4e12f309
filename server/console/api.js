// Calls the node's JSON API, and declares the types of its responses.

/**
 * @typedef {{p50: ?number, p99: ?number, stages?: [string, number][]}} Latency In microseconds.
 * @typedef {{produced: number, records: number, consumed: number, from_disk: number,
 *   hit_rate: ?number, produce: Latency, fetch: Latency}} Rates Amounts are per second.
 * @typedef {{cpu: ?number, is_responsive: boolean, load: ?number, connections: number,
 *   replicas: number, stalls: number}} Shard
 * @typedef {{path: string, total_bytes: number, free_bytes: number}} DataDir
 * @typedef {{version: string, uptime_seconds: number, not_ready_because: ?string,
 *   data_dirs: DataDir[], hung_dirs: string[], damaged_replicas: number, slow_requests: number,
 *   errors: number, shards: Shard[]}} Facts
 * @typedef {{is_current: boolean, age_seconds: ?number, error: ?string, facts: ?Facts,
 *   recent: ?Rates}} NodeReport The facts are those of the last report, however old.
 * @typedef {{id: number, address: ?string, rack: ?string, leader_count: number,
 *   state: "up" | "stopping" | "silent" | "down" | "unknown", replica_count: ?number,
 *   report: ?NodeReport}} Broker
 * @typedef {{offline_count: number, under_min_isr_count: number,
 *   under_replicated_count: number, partition_count: number}} PartitionCounts
 * @typedef {PartitionCounts & {version: string, node_id: number, cluster_id: string,
 *   is_broker: boolean, uptime_seconds: number, is_ready: boolean, has_quorum: boolean,
 *   metadata_age_seconds: ?number, controller: ?number, brokers: Broker[], topic_count: number,
 *   user: ?{principal: string, has_session: boolean}, has_figures: boolean,
 *   report: ?NodeReport, recent: ?Rates}} NodeStatus
 * @typedef {{age_seconds: number, total: ?Rates, brokers: (?Rates)[]}} Point
 * @typedef {{minutes: number, step_seconds: number, delay_seconds: number, brokers: number[],
 *   points: Point[]}} History
 *
 * @typedef {PartitionCounts & {name: string, replication_factor: ?number, size_bytes: ?number,
 *   produced_bytes_per_second: ?number, consumed_bytes_per_second: ?number}} Topic
 * @typedef {{partition: number, leader: ?number, leader_epoch: number, replicas: number[],
 *   adding: number[], isr: number[], min_isr: number, start_offset: ?number, end_offset: ?number,
 *   size_bytes: ?number}} Partition
 *
 * @typedef {{outlook: ?("safe" | "unknown" | "falling" | "out"),
 *   falls_out_in_seconds: ?number, is_stopped: ?boolean}} Forecast
 * @typedef {Forecast & {group: string, offset: number, position_bytes: number,
 *   lag_records: number}} Reader
 * @typedef {{topic: string, partition: number, node_id: number, is_leader: ?boolean,
 *   size_bytes: number, resident_bytes: number, history_seconds: ?number, strip: number[], groups: Reader[]}} Log
 * @typedef {{cache_bytes: number, disk_bytes: number, hit_rate: ?number,
 *   recent_hit_rate: ?number}} Hits
 * @typedef {{size_bytes: number, resident_bytes: number, bucket_bytes: number,
 *   topic_totals: object[], headroom_bytes: ?number,
 *   history_seconds: ?number, holds_everything: boolean, measured_seconds: ?number, hits: Hits,
 *   topics: (Hits & {topic: string})[], clients: (Hits & {client_id: string})[],
 *   groups: (Forecast & {group: string, lag_records: number})[], partition_count: number,
 *   partitions: Log[], nodes: object[], age_seconds: number, notes: string[]}} CacheReport
 *
 * @typedef {{topic: string, partition: number, committed_offset: ?number, end_offset: ?number,
 *   lag_records: ?number, lag_seconds: ?number}} Commit
 * @typedef {{member_id: string, instance_id: ?string, client_id: string, host: string,
 *   assignment: Record<string, number[]>}} Member
 * @typedef {{name: string, state: string, coordinator: ?number, topics: string[],
 *   lag_records: ?number, lag_seconds: ?number, trend: ?("growing" | "shrinking" | "steady"),
 *   last_seen: ?{age_seconds: number, lag_records: ?number}, partitions: ?Commit[],
 *   lag_history: ?[number, number][], is_share: boolean,
 *   members?: Member[], protocol?: string, assignor?: ?string,
 *   last_rebalance?: ?string}} Group
 *
 * @typedef {{lag_records: ?number, lag_seconds: ?number}} LinkLag
 * @typedef {LinkLag & {name: string, state: "linked" | "stuck" | "promoted",
 *   partitions: {partition: number, is_stopped: boolean, problem: ?string}[]}} LinkedTopic
 * @typedef {LinkLag & {name: string, state: "active" | "paused" | "promoted", healthy: boolean,
 *   source: string[], problems: string[], notices: string[], topics: LinkedTopic[]}} Link
 *
 * @typedef {{text: string, size_bytes: number, is_utf8: boolean, is_cut: boolean,
 *   decoded?: Field, schema?: {id: number, type: string}, decoding_error?: string}} Field
 * @typedef {{partition: number, offset: number, timestamp_ms: ?number, key: ?Field, value: ?Field,
 *   transaction: ?("committed" | "aborted" | "open" | "unstable"), header_count: number,
 *   headers: {name: Field, value: ?Field}[]}} KafkaRecord
 * @typedef {{start_offset: ?number, end_offset: ?number, records: KafkaRecord[], older: string,
 *   newer: string, offsets_read: number, offsets_older: number, offsets_newer: number,
 *   offsets_left: number, offline_partitions: number[]}} RecordPage
 */

const TIMEOUT_MS = 20_000;

/** The node responded with an error status. */
export class HttpError extends Error {
  /** @param {number} status @param {string} why */
  constructor(status, why) {
    super(why);
    this.status = status;
  }
}

/** The node did not respond. */
export class NetworkError extends Error {}

/** @param {string} route @param {import("./address.js").Query} [query] */
export function apiUrl(route, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== null));
  return `api/${route}?${search}`.replace(/\?$/, "");
}

/** @param {string} route @param {import("./address.js").Query} [query] @param {number} [timeoutMs] */
export function ask(route, query = {}, timeoutMs = TIMEOUT_MS) {
  return send(apiUrl(route, query), { signal: AbortSignal.timeout(timeoutMs) });
}

/** @param {"login" | "logout"} route @param {object} [fields] */
export function post(route, fields = {}) {
  const [headers, body] = [{ "Content-Type": "application/json" }, JSON.stringify(fields)];
  return send(apiUrl(route), {
    method: "POST",
    headers,
    body,
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
}

/** @param {string} url @param {RequestInit} options @returns {Promise<any>} */
async function send(url, options) {
  let response, body;
  try {
    response = await fetch(url, options);
    body = await response.text();
  } catch (cause) {
    throw new NetworkError("the node does not answer", { cause });
  }
  if (!response.ok) throw new HttpError(response.status, body.trim().slice(0, 500));
  return JSON.parse(body);
}
