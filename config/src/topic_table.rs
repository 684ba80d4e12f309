//! Every topic setting, with the broker settings that give its default.

use super::setting::Effect::{Inapplicable, Supported};
use super::setting::Kind::{self, AnyOf, Bool, Custom, Double, Int, Long, OneOf, Text};
use super::setting::{INT, LONG, Setting, UNLIMITED, row};
use super::topic::ThrottledReplicas;

const MINUTE: i64 = 60_000;
const HOUR: i64 = 60 * MINUTE;
const CODECS: Kind = OneOf(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]);
const REPLICAS: Kind = Custom("a list of PARTITION:BROKER pairs, or *", |text| {
    ThrottledReplicas::parse(text).is_some()
});

pub(super) fn find(name: &str) -> Option<&'static Setting> {
    SETTINGS.iter().find(|setting| setting.name == name)
}

#[rustfmt::skip]
pub(super) static SETTINGS: &[Setting] = &[
    row(Supported, "cleanup.policy", AnyOf(&["delete", "compact"]), "delete",
        "Whether old records are deleted by retention, compacted by key, or both.")
        .broker(&[("log.cleanup.policy", 1)]),
    row(Supported, "compression.gzip.level", Int(-1, 9), "-1",
        "The level used when the broker compresses with gzip; -1 is the codec's own choice.")
        .broker(&[("compression.gzip.level", 1)]),
    row(Inapplicable, "compression.lz4.level", Int(1, 17), "9",
        "Penstock's lz4 has one level.")
        .broker(&[("compression.lz4.level", 1)]),
    row(Supported, "compression.type", CODECS, "producer",
        "The codec that batches are stored in; producer keeps them as they came.")
        .broker(&[("compression.type", 1)]),
    row(Supported, "compression.zstd.level", Int(-131_072, 22), "3",
        "The level used when the broker compresses with zstd.")
        .broker(&[("compression.zstd.level", 1)]),
    row(Supported, "delete.retention.ms", Long(0, LONG), "86400000",
        "How long compaction keeps a tombstone.")
        .broker(&[("log.cleaner.delete.retention.ms", 1)]),
    row(Supported, "file.delete.delay.ms", Long(0, LONG), "60000",
        "How long deleted files stay on disk.")
        .broker(&[("log.segment.delete.delay.ms", 1)]),
    row(Supported, "flush.messages", Long(1, LONG), UNLIMITED,
        "Sync a log after this many records. At 1, a write counts only once it is synced.")
        .broker(&[("log.flush.interval.messages", 1)]),
    row(Supported, "flush.ms", Long(0, LONG), UNLIMITED,
        "Sync a log once a record has waited this long.")
        .broker(&[("log.flush.interval.ms", 1), ("log.flush.scheduler.interval.ms", 1)]),
    row(Supported, "follower.replication.throttled.replicas", REPLICAS, "",
        "The replicas that follower.replication.throttled.rate applies to."),
    row(Supported, "index.interval.bytes", Int(0, INT), "4096",
        "Bytes of log between two entries of the offset index.")
        .broker(&[("log.index.interval.bytes", 1)]),
    row(Supported, "leader.replication.throttled.replicas", REPLICAS, "",
        "The replicas that leader.replication.throttled.rate applies to."),
    row(Supported, "local.retention.bytes", Long(-2, LONG), "-2",
        "Under tiered storage, the size to which uploaded segments are deleted from the disk. -2 means retention.bytes.")
        .broker(&[("log.local.retention.bytes", 1)]),
    row(Supported, "local.retention.ms", Long(-2, LONG), "-2",
        "Under tiered storage, the age at which uploaded segments are deleted from the disk. -2 means retention.ms.")
        .broker(&[("log.local.retention.ms", 1)]),
    row(Supported, "max.compaction.lag.ms", Long(1, LONG), UNLIMITED,
        "The longest that a record waits for compaction.")
        .broker(&[("log.cleaner.max.compaction.lag.ms", 1)]),
    row(Supported, "max.message.bytes", Int(0, INT), "1048588",
        "The largest batch accepted, measured after compression.")
        .broker(&[("message.max.bytes", 1)]),
    row(Inapplicable, "message.downconversion.enable", Bool, "true",
        "Records are never converted to the formats from before Kafka 0.11.")
        .broker(&[("log.message.downconversion.enable", 1)]),
    row(Inapplicable, "message.format.version", Text, "3.0-IV1",
        "Records are always stored in format 2.")
        .broker(&[("log.message.format.version", 1)]),
    row(Supported, "message.timestamp.after.max.ms", Long(0, LONG), UNLIMITED,
        "How far a record's timestamp may be ahead of the broker's clock.")
        .broker(&[("log.message.timestamp.after.max.ms", 1)]),
    row(Supported, "message.timestamp.before.max.ms", Long(0, LONG), UNLIMITED,
        "How far a record's timestamp may be behind the broker's clock.")
        .broker(&[("log.message.timestamp.before.max.ms", 1)]),
    row(Supported, "message.timestamp.difference.max.ms", Long(0, LONG), UNLIMITED,
        "The default of message.timestamp.before.max.ms and message.timestamp.after.max.ms.")
        .broker(&[("log.message.timestamp.difference.max.ms", 1)]),
    row(Supported, "message.timestamp.type", OneOf(&["CreateTime", "LogAppendTime"]), "CreateTime",
        "Whether the producer or the broker sets a record's timestamp.")
        .broker(&[("log.message.timestamp.type", 1)]),
    row(Supported, "min.cleanable.dirty.ratio", Double(0.0, 1.0), "0.5",
        "The uncompacted share of a log at which compaction starts.")
        .broker(&[("log.cleaner.min.cleanable.ratio", 1)]),
    row(Supported, "min.compaction.lag.ms", Long(0, LONG), "0",
        "How long a record is safe from compaction.")
        .broker(&[("log.cleaner.min.compaction.lag.ms", 1)]),
    row(Supported, "min.insync.replicas", Int(1, i16::MAX as i64), "2",
        "The smallest ISR that accepts acks=all writes and advances the high watermark. Unless it is \
         set, a partition of fewer than three replicas has 1.")
        .broker(&[("min.insync.replicas", 1)]).cluster_wide(),
    row(Inapplicable, "preallocate", Bool, "false",
        "Segments always grow as they are written.")
        .broker(&[("log.preallocate", 1)]),
    row(Supported, "remote.log.copy.disable", Bool, "false",
        "Stops uploads, and keeps what the bucket has until it expires."),
    row(Supported, "remote.log.delete.on.disable", Bool, "false",
        "Allows remote.storage.enable to be turned off, which deletes what the bucket has."),
    row(Supported, "remote.storage.enable", Bool, "false",
        "Uploads the topic's segments to the bucket of tiered storage."),
    row(Supported, "retention.bytes", Long(i64::MIN, LONG), "-1",
        "The size at which a partition drops its oldest segments; -1 is no limit.")
        .broker(&[("log.retention.bytes", 1)]),
    row(Supported, "retention.ms", Long(-1, LONG), "604800000",
        "The age at which a segment is dropped; -1 is no limit.")
        .broker(&[
            ("log.retention.ms", 1),
            ("log.retention.minutes", MINUTE),
            ("log.retention.hours", HOUR),
        ]),
    row(Supported, "segment.bytes", Int(14, INT), "1073741824",
        "The size at which a log starts a new segment.")
        .broker(&[("log.segment.bytes", 1)]),
    row(Supported, "segment.index.bytes", Int(4, INT), "10485760",
        "The index size at which a log starts a new segment.")
        .broker(&[("log.index.size.max.bytes", 1)]),
    row(Supported, "segment.jitter.ms", Long(0, LONG), "0",
        "The most that is subtracted at random from segment.ms, so that segments do not all roll at once.")
        .broker(&[("log.roll.jitter.ms", 1), ("log.roll.jitter.hours", HOUR)]),
    row(Supported, "segment.ms", Long(1, LONG), "604800000",
        "The age at which a log starts a new segment.")
        .broker(&[("log.roll.ms", 1), ("log.roll.hours", HOUR)]),
    row(Supported, "unclean.leader.election.enable", Bool, "false",
        "Whether a replica that may lack acknowledged records may become the leader when no in-sync or eligible leader replica (ELR) is available.")
        .broker(&[("unclean.leader.election.enable", 1)]).cluster_wide(),
];
