//! Kafka's broker settings that Penstock accepts and ignores. When a feature is implemented, its
//! rows change from `Unimplemented` to `Supported`.

use super::setting::Effect::{self, Inapplicable, Unimplemented};
use super::setting::Kind::{Double, Int, Short, Text};
use super::setting::{INT, Setting, row};

const SHORT: i64 = i16::MAX as i64;
pub(super) const PROTOCOL_VERSION: &str = "inter.broker.protocol.version";

#[rustfmt::skip]
pub(super) static SETTINGS: &[Setting] = &[
    row(Inapplicable, PROTOCOL_VERSION, Text, "3.9-IV0", "The Kafka release that Penstock answers as."),

    row(Unimplemented, "log.cleaner.io.max.bytes.per.second", Double(0.0, f64::MAX), "",
        "The disk bandwidth that compaction may use."),

    row(Unimplemented, "share.coordinator.state.topic.replication.factor", Short(1, SHORT), "3",
        "The share-group topic's replication factor."),
    row(Unimplemented, "share.coordinator.state.topic.min.isr", Short(1, SHORT), "2",
        "The share-group topic's minimum ISR."),

    row(Unimplemented, "max.connection.creation.rate", Int(0, INT), "2147483647",
        "The most new connections a second."),
];

/// Families of ignored settings, by name prefix. Their values are not kept.
pub(super) static FAMILIES: &[(&str, Effect)] = &[
    ("controller.quota.", Unimplemented),
    ("delegation.token.", Unimplemented),
    ("group.consumer.", Unimplemented),
    ("group.share.", Unimplemented),
    ("group.streams.", Unimplemented),
    ("sasl.", Unimplemented),
    ("share.", Unimplemented),
    ("alter.log.dirs.", Inapplicable),
    ("kafka.metrics.", Inapplicable),
    ("metrics.", Inapplicable),
    ("password.encoder.", Inapplicable),
    ("remote.", Inapplicable),
    ("rlmm.config.", Inapplicable),
    ("rsm.config.", Inapplicable),
    ("ssl.", Inapplicable),
    ("unstable.", Inapplicable),
    ("zookeeper.", Inapplicable),
];

/// Settings of the JVM broker's threads, buffers, timers and plug-ins. Their values are not kept.
pub(super) static JVM_ONLY: &[&str] = &[
    "auto.include.jmx.reporter",
    "background.threads",
    "broker.id.generation.enable",
    "control.plane.listener.name",
    "controlled.shutdown.max.retries",
    "controlled.shutdown.retry.backoff.ms",
    "controller.quorum.append.linger.ms",
    "controller.quorum.election.backoff.max.ms",
    "controller.quorum.fetch.timeout.ms",
    "controller.quorum.request.timeout.ms",
    "controller.quorum.retry.backoff.ms",
    "controller.socket.timeout.ms",
    "delete.records.purgatory.purge.interval.requests",
    "early.start.listeners",
    "eligible.leader.replicas.enable",
    "fetch.purgatory.purge.interval.requests",
    "group.coordinator.append.linger.ms",
    "group.coordinator.new.enable",
    "group.coordinator.threads",
    "initial.broker.registration.timeout.ms",
    "leader.imbalance.per.broker.percentage",
    "log.cleaner.io.buffer.load.factor",
    "log.cleaner.io.buffer.size",
    "log.cleaner.threads",
    "log.dir.failure.timeout.ms",
    "log.flush.start.offset.checkpoint.interval.ms",
    "metadata.log.max.snapshot.interval.ms",
    "metadata.log.segment.bytes",
    "metadata.log.segment.min.bytes",
    "metadata.log.segment.ms",
    "metadata.max.idle.interval.ms",
    "metadata.max.retention.bytes",
    "metadata.max.retention.ms",
    "metric.reporters",
    "num.io.threads",
    "num.network.threads",
    "num.recovery.threads.per.data.dir",
    "num.replica.alter.log.dirs.threads",
    "num.replica.fetchers",
    "offsets.commit.required.acks",
    "offsets.load.buffer.size",
    "producer.id.expiration.check.interval.ms",
    "producer.purgatory.purge.interval.requests",
    "queued.max.requests",
    "quota.window.num",
    "quota.window.size.seconds",
    "replica.high.watermark.checkpoint.interval.ms",
    "replica.socket.receive.buffer.bytes",
    "replica.socket.timeout.ms",
    "replication.quota.window.num",
    "replication.quota.window.size.seconds",
    "request.timeout.ms",
    "reserved.broker.max.id",
    "server.max.startup.time.ms",
    "socket.connection.setup.timeout.max.ms",
    "socket.connection.setup.timeout.ms",
    "transaction.abort.timed.out.transaction.cleanup.interval.ms",
    "transaction.state.log.load.buffer.size",
    "unclean.leader.election.interval.ms",
];

/// The effect of a Kafka setting that has no row in any table. `None` if the key is unknown.
pub(super) fn effect_of(key: &str) -> Option<Effect> {
    let family = || FAMILIES.iter().find(|(start, _)| key.starts_with(start));
    if JVM_ONLY.contains(&key) { Some(Inapplicable) } else { family().map(|&(_, effect)| effect) }
}
