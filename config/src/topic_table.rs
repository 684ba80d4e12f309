//! Every topic setting, with the broker settings that give its default.

use super::setting::Effect::{Never, Refused, Works};
use super::setting::Kind::{self, AnyOf, Bool, Double, Int, Long, OneOf, Shaped, Text};
use super::setting::{INT, LONG, NEVER, Setting, row};
use super::topic::ThrottledReplicas;

const MINUTE: i64 = 60_000;
const HOUR: i64 = 60 * MINUTE;
const CODECS: Kind = OneOf(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]);
const REPLICAS: Kind = Shaped("a list of PARTITION:BROKER pairs, or *", |text| {
    ThrottledReplicas::parse(text).is_some()
});

pub(super) fn find(name: &str) -> Option<&'static Setting> {
    SETTINGS.iter().find(|setting| setting.name == name)
}

#[rustfmt::skip]
pub(super) static SETTINGS: &[Setting] = &[
    row(Works, "cleanup.policy", AnyOf(&["delete", "compact"]), "delete",
        "Whether old records go by age and size, by key, or both.")
        .broker(&[("log.cleanup.policy", 1)]),
    row(Works, "compression.gzip.level", Int(-1, 9), "-1",
        "The level used when the broker compresses with gzip; -1 is the codec's own choice.")
        .broker(&[("compression.gzip.level", 1)]),
    row(Never, "compression.lz4.level", Int(1, 17), "9",
        "Penstock's lz4 has one level.")
        .broker(&[("compression.lz4.level", 1)]),
    row(Works, "compression.type", CODECS, "producer",
        "The codec that batches are stored in; producer keeps them as they came.")
        .broker(&[("compression.type", 1)]),
    row(Works, "compression.zstd.level", Int(-131_072, 22), "3",
        "The level used when the broker compresses with zstd.")
        .broker(&[("compression.zstd.level", 1)]),
    row(Works, "delete.retention.ms", Long(0, LONG), "86400000",
        "How long compaction keeps a tombstone.")
        .broker(&[("log.cleaner.delete.retention.ms", 1)]),
    row(Works, "file.delete.delay.ms", Long(0, LONG), "60000",
        "How long deleted files stay on disk.")
        .broker(&[("log.segment.delete.delay.ms", 1)]),
    row(Works, "flush.messages", Long(1, LONG), NEVER,
        "Sync a log after this many records. At 1, a write counts only once it is synced.")
        .broker(&[("log.flush.interval.messages", 1)]),
    row(Works, "flush.ms", Long(0, LONG), NEVER,
        "Sync a log once a record has waited this long.")
        .broker(&[("log.flush.interval.ms", 1), ("log.flush.scheduler.interval.ms", 1)]),
    row(Works, "follower.replication.throttled.replicas", REPLICAS, "",
        "The followers that follower.replication.throttled.rate holds back."),
    row(Works, "index.interval.bytes", Int(0, INT), "4096",
        "Bytes of log between two entries of the offset index.")
        .broker(&[("log.index.interval.bytes", 1)]),
    row(Works, "leader.replication.throttled.replicas", REPLICAS, "",
        "The leaders that leader.replication.throttled.rate holds back."),
    row(Never, "local.retention.bytes", Long(-2, LONG), "-2",
        "Applies only to tiered storage.")
        .broker(&[("log.local.retention.bytes", 1)]),
    row(Never, "local.retention.ms", Long(-2, LONG), "-2",
        "Applies only to tiered storage.")
        .broker(&[("log.local.retention.ms", 1)]),
    row(Works, "max.compaction.lag.ms", Long(1, LONG), NEVER,
        "The longest that a record waits for compaction.")
        .broker(&[("log.cleaner.max.compaction.lag.ms", 1)]),
    row(Works, "max.message.bytes", Int(0, INT), "1048588",
        "The largest batch accepted, measured after compression.")
        .broker(&[("message.max.bytes", 1)]),
    row(Never, "message.downconversion.enable", Bool, "true",
        "Records are never converted to the formats from before Kafka 0.11.")
        .broker(&[("log.message.downconversion.enable", 1)]),
    row(Never, "message.format.version", Text, "3.0-IV1",
        "Records are always stored in format 2.")
        .broker(&[("log.message.format.version", 1)]),
    row(Works, "message.timestamp.after.max.ms", Long(0, LONG), NEVER,
        "How far ahead of the broker's clock a record may be dated.")
        .broker(&[("log.message.timestamp.after.max.ms", 1)]),
    row(Works, "message.timestamp.before.max.ms", Long(0, LONG), NEVER,
        "How far behind the broker's clock a record may be dated.")
        .broker(&[("log.message.timestamp.before.max.ms", 1)]),
    row(Works, "message.timestamp.difference.max.ms", Long(0, LONG), NEVER,
        "Stands in for whichever of the before and after limits is not set.")
        .broker(&[("log.message.timestamp.difference.max.ms", 1)]),
    row(Works, "message.timestamp.type", OneOf(&["CreateTime", "LogAppendTime"]), "CreateTime",
        "Whether the producer or the broker dates a record.")
        .broker(&[("log.message.timestamp.type", 1)]),
    row(Works, "min.cleanable.dirty.ratio", Double(0.0, 1.0), "0.5",
        "The uncompacted share of a log at which compaction starts.")
        .broker(&[("log.cleaner.min.cleanable.ratio", 1)]),
    row(Works, "min.compaction.lag.ms", Long(0, LONG), "0",
        "How long a record is safe from compaction.")
        .broker(&[("log.cleaner.min.compaction.lag.ms", 1)]),
    row(Works, "min.insync.replicas", Int(1, i16::MAX as i64), "2",
        "The smallest ISR that takes acks=all writes and advances the high watermark. Unless it is \
         set, a partition of fewer than three replicas has 1.")
        .broker(&[("min.insync.replicas", 1)]).live_for_cluster(),
    row(Never, "preallocate", Bool, "false",
        "Segments always grow as they are written.")
        .broker(&[("log.preallocate", 1)]),
    row(Never, "remote.log.copy.disable", Bool, "false",
        "Applies only to tiered storage."),
    row(Never, "remote.log.delete.on.disable", Bool, "false",
        "Applies only to tiered storage."),
    row(Refused("Penstock has no tiered storage, so every record would stay on local disks"),
        "remote.storage.enable", Bool, "false",
        "Turns on tiered storage."),
    row(Works, "retention.bytes", Long(i64::MIN, LONG), "-1",
        "The size at which a partition drops its oldest segments; -1 is no limit.")
        .broker(&[("log.retention.bytes", 1)]),
    row(Works, "retention.ms", Long(-1, LONG), "604800000",
        "The age at which a segment is dropped; -1 is no limit.")
        .broker(&[
            ("log.retention.ms", 1),
            ("log.retention.minutes", MINUTE),
            ("log.retention.hours", HOUR),
        ]),
    row(Works, "segment.bytes", Int(14, INT), "1073741824",
        "The size at which a log starts a new segment.")
        .broker(&[("log.segment.bytes", 1)]),
    row(Works, "segment.index.bytes", Int(4, INT), "10485760",
        "The index size at which a log starts a new segment.")
        .broker(&[("log.index.size.max.bytes", 1)]),
    row(Works, "segment.jitter.ms", Long(0, LONG), "0",
        "The most that is taken at random off a segment's age limit, to spread rolls out.")
        .broker(&[("log.roll.jitter.ms", 1), ("log.roll.jitter.hours", HOUR)]),
    row(Works, "segment.ms", Long(1, LONG), "604800000",
        "The age at which a log starts a new segment.")
        .broker(&[("log.roll.ms", 1), ("log.roll.hours", HOUR)]),
    row(Works, "unclean.leader.election.enable", Bool, "false",
        "Whether a replica that may lack acknowledged records can lead when no other is left.")
        .broker(&[("unclean.leader.election.enable", 1)]).live_for_cluster(),
];
