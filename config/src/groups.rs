//! A broker's settings for groups, and for the topic that stores them.

use std::ops::RangeInclusive;

use penstock_core::metadata::Image;
use penstock_core::{Codec, Millis};

use super::Overrides;
use super::group_settings::{GroupDefaults, GroupSettings};
use super::setting::Effect::Supported;
use super::setting::Kind::{self, AnyOf, CustomText, Int, Long, Short};
use super::setting::{Conflict, INT, LONG, Setting, Values, row};

const REPLICATION_FACTOR: &str = "offsets.topic.replication.factor";
const MIGRATION_POLICY: &str = "group.consumer.migration.policy";
const POLICIES: Kind = CustomText("one of bidirectional, upgrade, downgrade, disabled", |text| {
    ["bidirectional", "upgrade", "downgrade", "disabled"].contains(&&*text.to_lowercase())
});

#[rustfmt::skip]
pub(super) static SETTINGS: &[Setting] = &[
    row(Supported, "group.coordinator.rebalance.protocols", AnyOf(&["classic", "consumer", "share"]),
        "classic,consumer,share", "The enabled group protocols. Classic groups and share groups are always enabled."),
    row(Supported, "group.memory.max.bytes", Long(1, LONG), "536870912",
        "The memory for groups and their members, beyond which a node refuses new groups. Penstock only."),
    row(Supported, "group.initial.rebalance.delay.ms", Int(0, INT), "3000",
        "How long a new classic group waits for more members."),
    row(Supported, "group.min.session.timeout.ms", Int(0, INT), "6000",
        "The shortest session timeout that a classic member may ask for."),
    row(Supported, "group.max.session.timeout.ms", Int(0, INT), "1800000",
        "The longest session timeout that a classic member may ask for."),
    row(Supported, "group.max.size", Int(1, INT), "2147483647", "The most members in a classic group."),
    row(Supported, "group.consumer.session.timeout.ms", Int(1, INT), "45000",
        "The session timeout of a member on the consumer protocol."),
    row(Supported, "group.consumer.min.session.timeout.ms", Int(1, INT), "45000",
        "The lowest consumer.session.timeout.ms of a group."),
    row(Supported, "group.consumer.max.session.timeout.ms", Int(1, INT), "60000",
        "The highest consumer.session.timeout.ms of a group."),
    row(Supported, "group.consumer.heartbeat.interval.ms", Int(1, INT), "5000",
        "The heartbeat interval of a member on the consumer protocol."),
    row(Supported, "group.consumer.min.heartbeat.interval.ms", Int(1, INT), "5000",
        "The lowest consumer.heartbeat.interval.ms of a group."),
    row(Supported, "group.consumer.max.heartbeat.interval.ms", Int(1, INT), "15000",
        "The highest consumer.heartbeat.interval.ms of a group."),
    row(Supported, "group.consumer.max.size", Int(1, INT), "2147483647",
        "The most members in a group on the consumer protocol."),
    row(Supported, MIGRATION_POLICY, POLICIES, "bidirectional",
        "Whether a group that has members may change to the consumer protocol (upgrade), and back (downgrade)."),
    row(Supported, "group.share.session.timeout.ms", Int(1, INT), "45000",
        "The session timeout of a share group's member."),
    row(Supported, "group.share.min.session.timeout.ms", Int(1, INT), "45000",
        "The lowest share.session.timeout.ms of a group."),
    row(Supported, "group.share.max.session.timeout.ms", Int(1, INT), "60000",
        "The highest share.session.timeout.ms of a group."),
    row(Supported, "group.share.heartbeat.interval.ms", Int(1, INT), "5000",
        "The heartbeat interval of a share group's member."),
    row(Supported, "group.share.min.heartbeat.interval.ms", Int(1, INT), "5000",
        "The lowest share.heartbeat.interval.ms of a group."),
    row(Supported, "group.share.max.heartbeat.interval.ms", Int(1, INT), "15000",
        "The highest share.heartbeat.interval.ms of a group."),
    row(Supported, "group.share.record.lock.duration.ms", Int(1000, 3_600_000), "30000",
        "How long a share group's member holds a record before another member may get it."),
    row(Supported, "group.share.min.record.lock.duration.ms", Int(1000, 30_000), "15000",
        "The lowest share.record.lock.duration.ms of a group."),
    row(Supported, "group.share.max.record.lock.duration.ms", Int(30_000, 3_600_000), "60000",
        "The highest share.record.lock.duration.ms of a group."),
    row(Supported, "group.share.delivery.count.limit", Int(2, 10), "5",
        "The most times that a share group delivers a record."),
    row(Supported, "group.share.min.delivery.count.limit", Int(2, 5), "2",
        "The lowest share.delivery.count.limit of a group."),
    row(Supported, "group.share.max.delivery.count.limit", Int(5, 25), "10",
        "The highest share.delivery.count.limit of a group."),
    row(Supported, "group.share.partition.max.record.locks", Int(100, 10_000), "2000",
        "The most records of one partition that a share group has in flight."),
    row(Supported, "group.share.min.partition.max.record.locks", Int(100, 2000), "100",
        "The lowest share.partition.max.record.locks of a group."),
    row(Supported, "group.share.max.partition.max.record.locks", Int(2000, 10_000), "4000",
        "The highest share.partition.max.record.locks of a group."),
    row(Supported, "group.share.max.size", Int(1, 1000), "200", "The most members in a share group."),
    row(Supported, "group.share.max.share.sessions", Int(1, INT), "2000",
        "The most share sessions on a broker."),
    row(Supported, "offset.metadata.max.bytes", Int(0, INT), "4096",
        "The largest metadata string in an offset commit."),
    row(Supported, "offsets.commit.timeout.ms", Int(1, INT), "5000",
        "How long a commit waits to be replicated."),
    row(Supported, "offsets.memory.max.bytes", Long(1, LONG), "536870912",
        "The memory for committed offsets, beyond which a node refuses a group's first commit. Penstock only."),
    row(Supported, "offsets.retention.minutes", Int(1, INT), "10080",
        "How long a group keeps the offsets of a topic that it no longer reads."),
    row(Supported, "offsets.retention.check.interval.ms", Long(1, LONG), "600000",
        "How often offsets are expired."),
    row(Supported, "offsets.topic.compression.codec", Int(0, 4), "0",
        "The offsets topic's codec: 0 for none, then gzip, snappy, lz4 and zstd."),
    row(Supported, "offsets.topic.num.partitions", Int(1, INT), "50",
        "The partitions that the offsets topic is created with."),
    row(Supported, REPLICATION_FACTOR, Short(1, i16::MAX as i64), "3",
        "The replication factor of the offsets topic. Unless it is set, a cluster of fewer \
         brokers puts a replica on each, and adds more as brokers join."),
    row(Supported, "offsets.topic.segment.bytes", Int(1, INT), "104857600",
        "The segment size that the offsets topic is created with."),
];

#[derive(Clone, Debug)]
pub struct GroupConfig {
    pub offers_consumer_protocol: bool,
    /// Whether a classic group that has members may change to the consumer protocol.
    pub allows_upgrade: bool,
    /// Whether a group changes back to the classic protocol once it has only classic members.
    pub allows_downgrade: bool,
    pub initial_rebalance_delay_ms: Millis,
    pub session_timeouts_ms: RangeInclusive<Millis>,
    pub max_members: usize,
    pub defaults: GroupDefaults,
    pub max_consumers: usize,
    pub max_share_members: usize,
    pub max_share_sessions: usize,
    pub max_metadata_bytes: usize,
    pub group_memory_bytes: usize,
    pub offset_memory_bytes: usize,
    pub commit_timeout_ms: Millis,
    pub offsets_retention_ms: i64,
    pub expiry_check_interval_ms: Millis,
    pub codec: Codec,
    pub partitions: i32,
    /// `None` means that the replication factor follows the number of brokers.
    pub replication_factor: Option<i16>,
    pub segment_bytes: u32,
}

impl GroupConfig {
    /// The settings in force for one group.
    pub fn of_group(&self, image: &Image, group: &str) -> GroupSettings {
        self.defaults.in_force(image.group_overrides.get(group).map_or(&Overrides::new(), |it| it))
    }

    pub(super) fn read(values: &impl Values, set: &Overrides) -> Result<Self, Conflict> {
        let ordered = |lesser: &'static str, greater: &str| {
            let (low, high): (Millis, Millis) = (values.get(lesser), values.get(greater));
            let problem =
                || format!("{lesser} cannot be {low}: it must be at most {greater}, {high}");
            if low <= high { Ok(low..=high) } else { Err((lesser, problem())) }
        };
        let defaults = GroupDefaults::read(values, set)?;
        let classic = ordered("group.min.session.timeout.ms", "group.max.session.timeout.ms")?;
        let protocols = values.list("group.coordinator.rebalance.protocols");
        let policy = values.get::<String>(MIGRATION_POLICY).to_lowercase();
        Ok(Self {
            offers_consumer_protocol: protocols.iter().any(|name| name == "consumer"),
            allows_upgrade: ["bidirectional", "upgrade"].contains(&&*policy),
            allows_downgrade: ["bidirectional", "downgrade"].contains(&&*policy),
            initial_rebalance_delay_ms: values.get("group.initial.rebalance.delay.ms"),
            session_timeouts_ms: classic,
            max_members: values.get("group.max.size"),
            defaults,
            max_consumers: values.get("group.consumer.max.size"),
            max_share_members: values.get("group.share.max.size"),
            max_share_sessions: values.get("group.share.max.share.sessions"),
            max_metadata_bytes: values.get("offset.metadata.max.bytes"),
            group_memory_bytes: values.get("group.memory.max.bytes"),
            offset_memory_bytes: values.get("offsets.memory.max.bytes"),
            commit_timeout_ms: values.get("offsets.commit.timeout.ms"),
            offsets_retention_ms: values.get::<i64>("offsets.retention.minutes") * 60_000,
            expiry_check_interval_ms: values.get("offsets.retention.check.interval.ms"),
            codec: Codec::ALL[values.get::<usize>("offsets.topic.compression.codec")],
            partitions: values.get("offsets.topic.num.partitions"),
            replication_factor: values
                .optional(REPLICATION_FACTOR)
                .filter(|_| set.contains_key(REPLICATION_FACTOR)),
            segment_bytes: values.get("offsets.topic.segment.bytes"),
        })
    }
}
