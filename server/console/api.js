// Calls the node's JSON API, and declares the types of its responses.

/**
 * @typedef {{counts: number[], stage_us: Record<string, number>}} Timings
 * @typedef {{id: number, address: ?string, rack: ?string, state: "up" | "stopping" | "down",
 *   leader_count: number, replica_count: number}} Broker
 * @typedef {{cpu: number, is_responsive: boolean, cpu_seconds: number, connections: number,
 *   replicas: number, stalls: number}} Shard
 * @typedef {{offline_count: number, under_min_isr_count: number,
 *   under_replicated_count: number, partition_count: number}} PartitionCounts
 * @typedef {PartitionCounts & {version: string, node_id: number, cluster_id: string,
 *   is_broker: boolean, uptime_seconds: number, not_ready_because: ?string, controller: ?number,
 *   brokers: Broker[], topic_count: number, shards: Shard[], totals: Record<string, number>,
 *   data_dirs: {path: string, total_bytes: number, free_bytes: number}[],
 *   latency: {bounds_us: (?number)[], produce: Timings, fetch: Timings}}} NodeStatus
 *
 * @typedef {PartitionCounts & {name: string, replication_factor: ?number, produced_bytes: number,
 *   consumed_bytes: number}} Topic
 * @typedef {{partition: number, leader: ?number, leader_epoch: number, replicas: number[],
 *   adding: number[], isr: number[], min_isr: number}} Partition
 *
 * @typedef {{outlook: ?("safe" | "unknown" | "falling" | "out"),
 *   falls_out_in_seconds: ?number, is_stopped: ?boolean}} Forecast
 * @typedef {Forecast & {group: string, offset: number, position_bytes: number,
 *   lag_records: number}} Reader
 * @typedef {{topic: string, partition: number, is_leader: ?boolean, size_bytes: number,
 *   resident_bytes: number, history_seconds: ?number, strip: number[], groups: Reader[]}} Log
 * @typedef {{cache_bytes: number, disk_bytes: number, hit_rate: ?number,
 *   recent_hit_rate: ?number}} Hits
 * @typedef {{size_bytes: number, resident_bytes: number, headroom_bytes: ?number,
 *   history_seconds: ?number, holds_everything: boolean, measured_seconds: ?number, hits: Hits,
 *   topics: (Hits & {topic: string})[], clients: (Hits & {client_id: string})[],
 *   groups: (Forecast & {group: string, lag_records: number})[], partition_count: number,
 *   partitions: Log[], notes: string[]}} CacheReport
 *
 * @typedef {{topic: string, partition: number, committed_offset: ?number, end_offset: ?number,
 *   lag_records: ?number}} Commit
 * @typedef {Forecast & {name: string, state: string, coordinator: number, topics: string[],
 *   lag_records: ?number, partitions: ?Commit[]}} Group
 *
 * @typedef {{text: string, size_bytes: number, is_utf8: boolean, is_cut: boolean}} Field
 * @typedef {{offset: number, timestamp_ms: ?number, key: ?Field, value: ?Field,
 *   header_count: number, headers: {name: Field, value: ?Field}[]}} KafkaRecord
 * @typedef {{start_offset: number, end_offset: number, records: KafkaRecord[]}} RecordPage
 */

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

/**
 * @param {string} route
 * @param {Record<string, string | number | null>} [query] A null value leaves its name out.
 * @param {number} [timeoutMs]
 * @returns {Promise<any>}
 */
export async function ask(route, query = {}, timeoutMs = 20_000) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== null));
  const url = `api/${route}?${search}`.replace(/\?$/, "");
  let response, body;
  try {
    response = await fetch(url, { signal: AbortSignal.timeout(timeoutMs) });
    body = await response.text();
  } catch (cause) {
    throw new NetworkError("the node does not answer", { cause });
  }
  if (!response.ok) throw new HttpError(response.status, body.trim().slice(0, 500));
  return JSON.parse(body);
}
