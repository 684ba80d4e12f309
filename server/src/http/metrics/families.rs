//! Every metric: its name, its labels, what it means and where its value comes from.

use std::collections::BTreeMap;

use penstock_broker::metrics::{FetchedBytes, RequestKind, Stage, api_name};
use penstock_core::ErrorCode;
use penstock_tuning::cache::Outlook;

use super::Scrape;
use super::exposition::Exposition;
use crate::http::counters::ShardLoad;

pub(super) fn expose(scrape: &Scrape) -> Exposition {
    let mut out = Exposition::default();
    for part in [
        node,
        traffic,
        requests,
        shards,
        replication,
        storage,
        groups,
        share_groups,
        tiered_storage,
        links,
        transactions,
        clients,
        process,
    ] {
        part(scrape, &mut out);
    }
    out
}

#[rustfmt::skip]
fn node(scrape: &Scrape, out: &mut Exposition) {
    out.family("penstock_info", &["version", "node_id", "cluster_id"], "Always 1.")
        .sample(&[env!("CARGO_PKG_VERSION"), &scrape.node_id.to_string(), &scrape.cluster_id], 1);
    out.single("penstock_ready", "1 while /ready answers 200.", Some(u8::from(scrape.is_ready)));
    out.family("penstock_io_backend", &["backend"],
        "Always 1. The backend is `epoll` if any thread has no ring, and otherwise `io_uring`. `penstock doctor` tells how to allow rings.")
        .sample(&[if scrape.uses_epoll { "epoll" } else { "io_uring" }], 1);
    out.family("penstock_certificate_expiry_timestamp_seconds", &["store", "location", "subject", "serial"],
        "When a certificate in use expires, in seconds since 1970: each of a key store's chain and of a trust store.");
    for it in &scrape.certificates {
        out.sample(&[it.store, &it.location, &it.subject, &it.serial], it.not_after_seconds);
    }
    out.single("penstock_log_lines_dropped_total",
        "Log lines dropped because standard error was too slow.", Some(crate::logging::dropped_lines()));
    out.single("penstock_audit_events_dropped_total",
        "Events missing from the audit log, because of a flood or a failing disk.", scrape.audit_drops);
    out.single("penstock_survey_complete",
        "1 if the last scan of the page cache and the groups missed nothing.",
        Some(u8::from(scrape.scan.as_ref().is_some_and(|scan| scan.is_complete))));
    out.single("penstock_survey_age_seconds", "Time since the last scan began.",
        scrape.scan.as_ref().map(|scan| scan.began.elapsed().as_secs_f64()));
}

#[rustfmt::skip]
fn traffic(scrape: &Scrape, out: &mut Exposition) {
    let (topics, clients) = (&scrape.totals.topics, &scrape.totals.clients);
    let sources = |bytes: FetchedBytes| [("cache", bytes.cache), ("disk", bytes.disk)];
    out.family("penstock_produced_bytes_total", &["topic"], "Bytes of batches appended as leader.");
    topics.iter().for_each(|(name, topic)| out.sample(&[name], topic.produced_bytes));
    out.family("penstock_produced_records_total", &["topic"], "Records appended as leader.");
    topics.iter().for_each(|(name, topic)| out.sample(&[name], topic.produced_records));
    out.family("penstock_fetched_bytes_total", &["topic", "reader", "source"],
        "Bytes fetched by consumers or followers, from the page cache or the disk.");
    for (name, topic) in topics {
        for (reader, bytes) in [("consumer", topic.by_consumers), ("follower", topic.by_followers)] {
            sources(bytes).iter().for_each(|(source, bytes)| out.sample(&[name, reader, source], bytes));
        }
    }
    out.family("penstock_client_fetched_bytes_total", &["client_id", "source"],
        "Bytes fetched by each client id, from the page cache or the disk.");
    for (id, bytes) in clients {
        sources(*bytes).iter().for_each(|(source, bytes)| out.sample(&[id, source], bytes));
    }
}

#[rustfmt::skip]
fn requests(scrape: &Scrape, out: &mut Exposition) {
    let total = &scrape.totals.counts;
    out.histograms("penstock_request_duration_seconds", &["api"],
        "Time from reading a request to sending the end of its response, less any long poll.");
    for (key, histogram) in (0..).zip(&total.requests).filter(|(_, it)| it.count() > 0) {
        out.histogram(&[&api_name(key)], histogram);
    }
    out.histograms("penstock_request_stage_seconds", &["kind", "stage"],
        "Time in one stage, for the requests that spent any time in it.");
    for (kind, stages) in RequestKind::ALL.iter().zip(&total.stages) {
        for (stage, histogram) in Stage::ALL.iter().zip(stages).filter(|(_, it)| it.count() > 0) {
            out.histogram(&[kind.name(), stage.name()], histogram);
        }
    }
    out.family("penstock_slow_requests_total", &["stage"],
        "Requests over slow.request.threshold.ms, by their longest stage.");
    for (stage, count) in Stage::ALL.iter().zip(total.slow_requests).filter(|it| *it.0 != Stage::Wait) {
        out.sample(&[stage.name()], count);
    }
    out.family("penstock_request_errors_total", &["api", "error"],
        "Error codes returned by a partition, a coordinator or the controller.");
    for ((api, code), count) in &total.errors {
        out.sample(&[&api_name(*api), &format!("{:?}", ErrorCode::from(*code))], count);
    }
    out.single("penstock_connection_faults_total",
        "Connections closed for a bad request, a failed handshake or a limit, or for stalling.", Some(total.events.connection_faults));
    out.single("penstock_failed_logins_total", "Failed SASL authentications on client listeners.", Some(total.events.failed_logins));
    out.single("penstock_acl_denials_total", "Operations that the ACLs denied.", Some(total.events.denials));
    out.single("penstock_quota_pause_seconds_total",
        "Time for which quotas throttled connections.", Some(total.events.throttled_ms as f64 / 1000.0));
}

#[rustfmt::skip]
fn shards(scrape: &Scrape, out: &mut Exposition) {
    let mut each = |name, help, value: fn(&ShardLoad) -> f64| {
        out.family(name, &["shard"], help);
        for (index, shard) in scrape.totals.shards.iter().enumerate() {
            out.sample(&[&index.to_string()], value(shard));
        }
    };
    each("penstock_shard_cpu_seconds_total", "CPU time of the shard's thread. Its rate is the load.",
        |it| it.cpu_seconds);
    each("penstock_shard_stalls_total", "Turns of the shard's event loop that took 50 ms or more.", |it| it.stalls as f64);
    each("penstock_shard_stalled_seconds_total", "Time in turns that took 50 ms or more.", |it| it.stalled_seconds);
    each("penstock_shard_responsive", "0 if the shard did not respond within 1 s, so that its metrics are stale.",
        |it| u8::from(it.is_responsive).into());
    each("penstock_shard_connections", "Client connections that the shard serves.", |it| it.connections as f64);
    each("penstock_shard_replicas", "Replicas that the shard owns.", |it| it.replicas as f64);
    each("penstock_shard_turns_total", "Turns of the shard's event loop.", |it| it.events.turns as f64);
    each("penstock_shard_messages_total", "Messages that the shard has sent to other shards.",
        |it| it.events.cross_core_messages as f64);
    each("penstock_shard_connections_moved_total", "Connections that have moved to the shard.",
        |it| it.events.connections_moved as f64);
    each("penstock_shard_replicas_moved_total", "Replicas that have moved to the shard.",
        |it| it.events.replicas_moved as f64);
}

#[rustfmt::skip]
fn replication(scrape: &Scrape, out: &mut Exposition) {
    let (events, led) = (scrape.totals.counts.events, scrape.led);
    out.single("penstock_leader_partitions", "Partitions that this node leads.", Some(led.partitions));
    out.single("penstock_under_replicated_partitions", "Partitions led by this node that have a replica outside the ISR.",
        Some(led.under_replicated));
    out.single("penstock_under_min_isr_partitions", "Partitions led by this node that are below min.insync.replicas, and so reject acks=all.",
        Some(led.under_min_isr));
    out.single("penstock_offline_partitions", "Partitions of the whole cluster without a leader.",
        Some(scrape.offline));
    out.single("penstock_isr_shrinks_total", "ISR shrinks of partitions led by this node.",
        Some(events.isr_shrinks));
    out.single("penstock_isr_expansions_total", "ISR expansions of partitions led by this node.",
        Some(events.isr_expansions));
    out.single("penstock_leader_elections_total", "Leader elections that this node won.",
        Some(events.elections));
    out.single("penstock_unclean_leader_elections_total",
        "Leader elections that this node won without being known to hold every committed record.", Some(events.unclean_elections));
    out.family("penstock_brokers", &["state"], "Registered brokers that are up or down.");
    ["up", "down"].iter().zip(scrape.brokers).for_each(|(state, count)| out.sample(&[state], count));
    out.single("penstock_active_controller", "1 on the active controller.",
        Some(u8::from(scrape.controller == Some(scrape.node_id))));
    out.single("penstock_controller_changes_total", "Changes of the active controller that this node saw.",
        Some(scrape.controller_changes));
}

#[rustfmt::skip]
fn storage(scrape: &Scrape, out: &mut Exposition) {
    out.family("penstock_disk_size_bytes", &["dir"], "Size of a data directory's filesystem.");
    scrape.data_dirs.iter().for_each(|dir| out.sample(&[&dir.path], dir.total_bytes));
    out.family("penstock_disk_free_bytes", &["dir"], "Free space of a data directory's filesystem, less the reserve that produces may not use.");
    scrape.data_dirs.iter().for_each(|dir| out.sample(&[&dir.path], dir.free_bytes));
    out.family("penstock_coordinator_memory_bytes", &["kind"], "What the coordinators hold, counted against `KIND.memory.max.bytes`.");
    scrape.coordinator_bytes.iter().for_each(|(kind, bytes)| out.sample(&[kind], bytes));
    out.family("penstock_log_dir_hung", &["dir"], "1 while a write to a log directory has taken longer than `log.io.timeout.ms`.");
    scrape.hung_dirs.iter().for_each(|(dir, is_hung)| out.sample(&[dir], u8::from(*is_hung)));
    out.single("penstock_storage_errors_total", "Reads and writes of logs that failed.",
        Some(scrape.totals.counts.events.storage_errors));
    let events = scrape.totals.counts.events;
    out.family("penstock_damaged_records", &["topic", "partition"],
        "Offsets that a replica on this node cannot serve, until they are repaired.");
    for ((topic, index), offsets) in &scrape.totals.damage {
        out.sample(&[topic, &index.to_string()], offsets);
    }
    out.single("penstock_damage_found_total", "Damaged ranges that were found.", Some(events.damaged_ranges));
    out.single("penstock_repaired_records_total", "Damaged offsets that are intact again.",
        Some(events.repaired_records));
    out.single("penstock_scrubbed_bytes_total", "Bytes read from the disk only to verify them.",
        Some(events.scrubbed_bytes));
    let (report, mut topics) = (scrape.scan.as_ref().map(|it| &it.report), BTreeMap::new());
    for partition in report.iter().flat_map(|report| &report.partitions) {
        let (size, resident) = topics.entry(&partition.topic).or_insert((0, 0));
        (*size, *resident) = (*size + partition.size_bytes, *resident + partition.resident_bytes);
    }
    out.family("penstock_log_bytes", &["topic"], "Size of a topic's replicas on this node.");
    topics.iter().for_each(|(name, sizes)| out.sample(&[name], sizes.0));
    out.family("penstock_cache_resident_bytes", &["topic"], "Bytes of a topic's replicas that are in this node's page cache.");
    topics.iter().for_each(|(name, sizes)| out.sample(&[name], sizes.1));
    out.single("penstock_cache_history_seconds", "How far back a consumer can fetch without reading the disk.",
        report.and_then(|report| report.history_seconds));
}

#[rustfmt::skip]
fn groups(scrape: &Scrape, out: &mut Exposition) {
    out.family("penstock_group_lag_records", &["group", "topic"],
        "Consumer lag of the groups that this node coordinates, from the log start offset where there is no commit.");
    for ((group, topic), (records, _)) in &scrape.lags {
        records.iter().for_each(|records| out.sample(&[group, topic], records));
    }
    out.family("penstock_group_lag_seconds", &["group", "topic"],
        "Age of the oldest record that such a group has yet to read, by the record's timestamp.");
    for ((group, topic), (_, seconds)) in &scrape.lags {
        seconds.iter().for_each(|seconds| out.sample(&[group, topic], seconds));
    }
    out.family("penstock_group_cache_seconds_left", &["group"],
        "Time until a group falls out of this node's page cache: 0 if it has, +Inf if it keeps up.");
    for group in scrape.scan.iter().flat_map(|scan| &scan.report.groups) {
        match group.falls_out_in_seconds {
            Some(seconds) => out.sample(&[&group.group], seconds),
            None if group.outlook == Outlook::Safe => out.sample(&[&group.group], "+Inf"),
            None => {}
        }
    }
}

#[rustfmt::skip]
fn share_groups(scrape: &Scrape, out: &mut Exposition) {
    let counts = scrape.totals.counts.shares;
    out.single("penstock_share_acquired_records_total", "Records that share groups' members have acquired from this node.",
        Some(counts.acquired));
    out.family("penstock_share_acknowledged_records_total", &["type"],
        "Records that those members have acknowledged: `gap`, `accept`, `release`, `reject` or `renew`.");
    let types = ["gap", "accept", "release", "reject", "renew"];
    types.iter().zip(counts.acknowledged).for_each(|(kind, count)| out.sample(&[kind], count));
    out.single("penstock_share_lock_timeouts_total", "Acquired records whose locks expired.", Some(counts.lock_timeouts));
    out.single("penstock_share_archived_records_total",
        "Records that a share group gave up at its delivery count limit.", Some(counts.archived));
}

#[rustfmt::skip]
fn tiered_storage(scrape: &Scrape, out: &mut Exposition) {
    let [uploaded, downloaded] = [0, 1].map(|at| scrape.remote_bytes.map(|bytes| bytes[at]));
    out.single("penstock_remote_uploaded_bytes_total", "Bytes of records that this node has uploaded to the bucket.", uploaded);
    out.single("penstock_remote_downloaded_bytes_total", "Bytes of records that it has read from there.", downloaded);
    out.single("penstock_remote_errors_total", "Uploads, reads and deletions in the bucket that failed.",
        uploaded.map(|_| scrape.totals.counts.events.remote_errors));
    let mut topics = BTreeMap::<_, [u64; 3]>::new();
    for (id, it) in scrape.scan.iter().flat_map(|scan| &scan.remote_logs) {
        let own = [it.bytes, it.pending_records as u64, it.failure.is_some().into()];
        topics.entry(&id.topic).or_default().iter_mut().zip(own).for_each(|(sum, one)| *sum += one);
    }
    out.family("penstock_remote_log_bytes", &["topic"], "Size in the bucket of a topic's partitions that this node leads.");
    topics.iter().for_each(|(name, sums)| out.sample(&[name], sums[0]));
    out.family("penstock_remote_pending_records", &["topic"], "Committed records of those partitions that have yet to be uploaded.");
    topics.iter().for_each(|(name, sums)| out.sample(&[name], sums[1]));
    out.family("penstock_remote_failing_partitions", &["topic"], "Those of the partitions whose last change to the bucket failed.");
    topics.iter().for_each(|(name, sums)| out.sample(&[name], sums[2]));
}

#[rustfmt::skip]
fn links(scrape: &Scrape, out: &mut Exposition) {
    out.single("penstock_link_copied_bytes_total", "Bytes of records that this node has copied from links' sources.",
        Some(scrape.totals.counts.events.linked_bytes));
    let mut topics = BTreeMap::<[&str; 2], (i64, u64, usize)>::new();
    for ([link, topic], it) in scrape.scan.iter().flat_map(|scan| &scan.linked_logs) {
        let (records, ms, stuck) = topics.entry([link, topic]).or_default();
        *records = records.saturating_add(it.lag_records().unwrap_or(0));
        (*ms, *stuck) = (it.lag_ms.max(*ms), *stuck + usize::from(it.problem.is_some()));
    }
    out.family("penstock_link_lag_records", &["link", "topic"], "Records that the source was last seen to have beyond the linked partitions that this node leads.");
    topics.iter().for_each(|(labels, it)| out.sample(labels, it.0));
    out.family("penstock_link_lag_seconds", &["link", "topic"], "The longest time since one of those partitions had all that the source had.");
    topics.iter().for_each(|(labels, it)| out.sample(labels, it.1 as f64 / 1e3));
    out.family("penstock_link_stuck_partitions", &["link", "topic"], "Those of the partitions that have stopped, or keep failing.");
    topics.iter().for_each(|(labels, it)| out.sample(labels, it.2));
    out.family("penstock_link_problems", &["link"], "Failures to copy topics, settings, groups' offsets or ACLs. One broker reports them.");
    scrape.link_problems.iter().for_each(|(link, count)| out.sample(&[link], count));
}

#[rustfmt::skip]
fn transactions(scrape: &Scrape, out: &mut Exposition) {
    let blocking = || scrape.scan.iter().flat_map(|scan| &scan.blocking);
    let now_ms = std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64);
    out.family("penstock_oldest_transaction_seconds", &["topic", "partition", "producer_id"],
        "Age of the oldest open transaction in a partition led by this node.");
    for one in blocking() {
        let (index, producer) = (one.id.index.to_string(), one.producer.to_string());
        out.sample(&[&one.id.topic, &index, &producer], (now_ms - one.since_ms).max(0) as f64 / 1e3);
    }
    out.family("penstock_unstable_records", &["topic", "partition"],
        "Records past the last stable offset, which read_committed consumers cannot fetch yet.");
    blocking().for_each(|one| out.sample(&[&one.id.topic, &one.id.index.to_string()], one.unstable_records));
}

#[rustfmt::skip]
fn clients(scrape: &Scrape, out: &mut Exposition) {
    const SERIES: &[&str] =
        &["metric", "client_id", "client_instance_id", "principal", "broker", "topic", "partition", "attributes"];
    let report = &scrape.telemetry;
    out.family("penstock_client_info",
        &["client_id", "client_instance_id", "principal", "software_name", "software_version", "address", "group", "transactional_id"],
        "Always 1, for each client that has pushed metrics.");
    for (it, pushed) in &report.clients {
        let (id, [name, version]) = (it.id.to_string(), &it.software);
        out.sample(&[&it.client_id, &id, &it.principal, name, version, &it.address, &pushed.group, &pushed.transactional_id], 1);
    }
    for (is_counter, name, help) in [
        (false, "penstock_client_metric_value", "A gauge that a client pushed, in the client's own unit."),
        (true, "penstock_client_metric_total", "A counter that a client pushed, in the client's own unit."),
    ] {
        out.family(name, SERIES, help);
        for (client, pushed) in &report.clients {
            let id = client.id.to_string();
            for (it, sample) in pushed.samples.iter().filter(|(_, sample)| sample.is_counter == is_counter) {
                let labels = [&it.metric, &client.client_id, &id, &client.principal, &it.broker, &it.topic, &it.partition, &it.attributes];
                out.sample(&labels.map(String::as_str), sample.value);
            }
        }
    }
    out.family("penstock_client_metric_pushes_total", &["error"], "Pushes of clients' metrics, by their error or `None`.");
    for (code, count) in &report.pushes {
        let error = if *code == 0 { "None".into() } else { format!("{:?}", ErrorCode::from(*code)) };
        out.sample(&[&error], count);
    }
    out.single("penstock_client_metric_series_dropped_total",
        "Series left out of clients' pushes, for being over a limit or neither a gauge nor a sum.", Some(report.dropped_series));
}

fn process(scrape: &Scrape, out: &mut Exposition) {
    let process = &scrape.process;
    let (started, resident) = (process.started_unix_seconds, process.resident_bytes);
    out.single("process_start_time_seconds", "Start time of the process, as Unix time.", started);
    out.single("process_cpu_seconds_total", "CPU time of all threads.", process.cpu_seconds);
    let help = "Resident memory, without the page cache.";
    out.single("process_resident_memory_bytes", help, resident);
    out.single("process_open_fds", "Open file descriptors.", process.descriptors);
    out.single("process_max_fds", "The limit on open file descriptors.", process.max_descriptors);
}
