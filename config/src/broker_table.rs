//! The settings of a node, and the index that joins them with those derived from topic settings.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::setting::Effect::{Refused, Works};
use super::setting::Kind::{self, AnyOf, Bool, Int, List, Long, OneOf, Shaped, Text};
use super::setting::{Change, INT, LONG, NEVER, NO_PLUGINS, Setting, row};
use super::syntax::{
    PROTOCOLS, parse_cpus, parse_endpoints, parse_listeners, parse_protocol_map, parse_voters,
};
use super::{groups, inert_table, security_table, topic_table, transactions};

const LISTENERS: Kind =
    Shaped("a list of NAME://HOST:PORT", |text| parse_listeners(text).is_some());
pub(super) const RACK_SELECTOR: &str = "org.apache.kafka.common.replica.RackAwareReplicaSelector";
const SELECTORS: Kind =
    Shaped("org.apache.kafka.common.replica.RackAwareReplicaSelector", |text| {
        text.is_empty() || text == RACK_SELECTOR
    });
const PROTOCOL_MAP: Kind = Shaped(
    "a list of NAME:PROTOCOL, with each name once and PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL as the protocol",
    |text| parse_protocol_map(text).is_some(),
);
const VOTERS: Kind =
    Shaped("a list of ID@HOST:PORT with distinct ids", |text| parse_voters(text).is_some());
const ENDPOINTS: Kind = Shaped("a list of HOST:PORT", |text| parse_endpoints(text).is_some());
const HTTP_ADDRESS: Kind =
    Shaped("HOST:PORT, or empty", |text| text.is_empty() || super::Endpoint::parse(text).is_some());
const CPUS: Kind =
    Shaped("a list of distinct CPUs and ranges, such as 0,2-3", |text| parse_cpus(text).is_some());

pub(super) static TABLES: &[&[Setting]] = &[
    SETTINGS,
    security_table::BY_LISTENER,
    security_table::SETTINGS,
    groups::SETTINGS,
    transactions::SETTINGS,
    inert_table::SETTINGS,
];

/// Every broker setting by name.
pub(super) static ALL: LazyLock<BTreeMap<&str, Setting>> = LazyLock::new(|| {
    let declared = TABLES.iter().copied().flatten().copied();
    let derived = topic_table::SETTINGS.iter().flat_map(topic_defaults);
    declared.chain(derived).map(|setting| (setting.name, setting)).collect()
});

/// The setting in `listener.name.NAME.SETTING` or `listener.name.NAME.MECHANISM.SETTING`.
pub(super) fn without_listener_prefix(key: &str) -> Option<&str> {
    let rest = key.strip_prefix("listener.name.")?;
    // A listener's name may have dots, as may a mechanism's that came from a variable.
    let mut tails = rest.match_indices('.').map(|(dot, _)| &rest[dot + 1..]);
    let declared = tails.clone().find(|tail| ALL.contains_key(tail));
    declared.or(tails.clone().find(|tail| tail.starts_with("sasl."))).or(tails.next())
}

pub(super) fn is_secret(key: &str) -> bool {
    find(key).is_some_and(|setting| matches!(setting.kind, Kind::Secret))
}

/// By a key that may have a listener's prefix.
pub(super) fn find(key: &str) -> Option<&'static Setting> {
    ALL.get(without_listener_prefix(key).unwrap_or(key))
}

/// The broker settings behind one topic setting. As in Kafka, only the strongest may change live
/// and only the weakest has a default.
fn topic_defaults(topic: &'static Setting) -> impl Iterator<Item = Setting> {
    topic.synonyms.iter().enumerate().map(|(rank, &(name, factor))| {
        let mut setting = Setting { name, synonyms: &[], ..*topic };
        if rank > 0 {
            setting.change = Change::AtStart;
        }
        if rank + 1 < topic.synonyms.len() {
            setting.default = None;
        }
        if let (Long(min, _), 2..) = (topic.kind, factor) {
            setting.kind = Int(min, INT);
            let default = setting.default.and_then(|default| default.parse::<i64>().ok());
            // Leaked once, into a table that lasts as long as the process.
            setting.default = default.map(|default| &*(default / factor).to_string().leak());
        }
        setting
    })
}

#[rustfmt::skip]
pub(super) static SETTINGS: &[Setting] = &[
    row(Works, "process.roles", AnyOf(&["broker", "controller"]), "",
        "Whether this node holds partitions, votes in the controller quorum, or both."),
    row(Works, "node.id", Int(0, INT), "",
        "This node's number, unique in its cluster."),
    row(Works, "broker.id", Int(-1, INT), "",
        "The older name of node.id."),
    row(Works, "broker.rack", Text, "",
        "This broker's failure domain. A partition's copies are spread over racks."),
    row(Works, "log.dirs", List, "",
        "The directories that hold partitions. A properties file must set it."),
    row(Works, "log.dir", Text, "",
        "Used when log.dirs is not set."),
    row(Works, "metadata.log.dir", Text, "",
        "The directory that holds the cluster's metadata; by default the first of log.dirs."),
    row(Works, "num.shards", Int(1, 1024), "",
        "How many shards to run; by default one for each usable core. Penstock only."),
    row(Works, "shard.cpus", CPUS, "",
        "The CPUs to pin shards to, one shard each. Penstock only."),

    row(Works, "listeners", LISTENERS, "PLAINTEXT://:9092",
        "Where this node accepts connections. An empty host means every interface."),
    row(Works, "advertised.listeners", LISTENERS, "",
        "Where others are told to connect; by default the listener's host, or the fully qualified host name."),
    row(Works, "listener.security.protocol.map", PROTOCOL_MAP,
        "PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL",
        "Each listener's protocol."),
    row(Works, "inter.broker.listener.name", Text, "",
        "The listener that followers fetch from."),
    row(Works, "security.inter.broker.protocol", OneOf(PROTOCOLS), "PLAINTEXT",
        "Names the listener that followers fetch from, when inter.broker.listener.name is not set."),
    row(Works, "controller.listener.names", List, "",
        "The listeners that controllers are reached on."),
    row(Works, "socket.request.max.bytes", Int(1, INT), "104857600",
        "The largest request. A larger one closes its connection."),
    row(Works, "queued.max.request.bytes", Long(-1, LONG), "268435456",
        "Memory for requests not yet handled. It is always finite: -1 and 0 mean the default."),
    row(Works, "max.connections", Int(0, INT), "2147483647",
        "The most client connections open at once.").live(),
    row(Works, "connections.max.idle.ms", Long(-1, LONG), "600000",
        "How long a silent connection stays open; -1 is no limit."),
    row(Works, "socket.send.buffer.bytes", Int(-1, INT), "-1",
        "A socket's send buffer; -1 lets the kernel tune it."),
    row(Works, "socket.receive.buffer.bytes", Int(-1, INT), "-1",
        "A socket's receive buffer; -1 lets the kernel tune it."),
    row(Works, "socket.listen.backlog.size", Int(1, INT), "50",
        "How many connections may wait to be accepted."),

    row(Works, "auto.create.topics.enable", Bool, "true",
        "Whether asking for an unknown topic creates it."),
    row(Works, "delete.topic.enable", Bool, "true",
        "Whether topics may be deleted."),
    row(Works, "num.partitions", Int(1, INT), "1",
        "The partitions of a topic created without a count."),
    row(Works, "default.replication.factor", Int(1, i16::MAX as i64), "3",
        "The replication factor of a topic created without one. Unless it is set, a cluster of \
         fewer brokers puts a replica on each."),
    row(Works, "fetch.max.bytes", Int(1024, INT), "57671680",
        "The most that one fetch returns, unless its first batch is larger."),
    row(Works, "fetch.send.path", OneOf(&["sendfile", "splice", "copy"]), "sendfile",
        "How records go from the page cache to a socket. Penstock only."),
    row(Works, "num.cold.readers", Int(1, 256), "4",
        "How many reads from the disk may run at once for lagging readers. Penstock only."),
    row(Works, "slow.request.threshold.ms", Long(0, LONG), "500",
        "A request that takes this long, besides the wait that it asked for, is logged. Penstock only."),
    row(Works, "http.listener", HTTP_ADDRESS, "",
        "Where metrics and the console are served; 127.0.0.1:9644 without a properties file. Penstock only."),
    row(Works, "http.allowed.hosts", List, "",
        "Names besides this node's own that the console may be reached by. Penstock only."),
    row(Works, "max.incremental.fetch.session.cache.slots", Int(0, INT), "1000",
        "The most fetch sessions kept at once."),
    row(Works, "producer.id.expiration.ms", Int(1, INT), "86400000",
        "How long a partition remembers a silent idempotent producer."),
    row(Works, "log.flush.offset.checkpoint.interval.ms", Int(0, INT), "60000",
        "How often recovery points are written down."),
    row(Works, "log.scrub.interval.ms", Long(-1, LONG), "86400000",
        "How often each segment is read from the disk and verified; -1 is never. Penstock only."),
    row(Works, "log.scrub.max.bytes.per.second", Long(1, LONG), "16777216",
        "How fast the node may read for that. Penstock only."),

    row(Works, "replica.lag.time.max.ms", Long(1, LONG), "30000",
        "How long a follower may stay behind before it leaves the ISR."),
    row(Works, "replica.fetch.wait.max.ms", Int(0, INT), "500",
        "How long a follower's fetch waits for data."),
    row(Works, "replica.fetch.min.bytes", Int(0, INT), "1",
        "How much data a follower's fetch waits for."),
    row(Works, "replica.fetch.max.bytes", Int(0, INT), "1048576",
        "The most that a follower fetches of one partition at once."),
    row(Works, "replica.fetch.response.max.bytes", Int(0, INT), "10485760",
        "The most that a follower fetches at once."),
    row(Works, "replica.fetch.backoff.ms", Int(0, INT), "1000",
        "How long a follower waits after a failed fetch."),
    row(Works, "leader.replication.throttled.rate", Long(0, LONG), NEVER,
        "Bytes a second that this broker's throttled leaders send.").live(),
    row(Works, "follower.replication.throttled.rate", Long(0, LONG), NEVER,
        "Bytes a second that this broker's throttled followers fetch.").live(),

    row(Works, "controller.quorum.voters", VOTERS, "",
        "Every controller, by id and address."),
    row(Works, "controller.quorum.bootstrap.servers", ENDPOINTS, "",
        "Where to find controllers when controller.quorum.voters is not set."),
    row(Works, "controller.quorum.election.timeout.ms", Int(1, INT), "1000",
        "How long a voter goes without a leader before it stands for election."),
    row(Works, "broker.session.timeout.ms", Int(1, INT), "3000",
        "How long a broker may be silent before it is fenced."),
    row(Works, "broker.heartbeat.interval.ms", Int(1, INT), "500",
        "How often a broker reports to the controller; at most 1000 unless broker.session.timeout.ms is set."),
    row(Works, "auto.leader.rebalance.enable", Bool, "true",
        "Whether leadership returns to preferred replicas on its own."),
    row(Works, "leader.imbalance.check.interval.seconds", Long(1, LONG), "300",
        "How often leadership is returned to preferred replicas."),
    row(Works, "controlled.shutdown.enable", Bool, "true",
        "Whether a stopping broker first hands over its leaderships."),
    row(Works, "metadata.log.max.record.bytes.between.snapshots", Long(1, LONG), "20971520",
        "How much metadata log is written between two snapshots."),

    row(Works, "log.retention.check.interval.ms", Long(1, LONG), "300000",
        "How often retention runs."),
    row(Works, "log.initial.task.delay.ms", Long(0, LONG), "30000",
        "How long after start retention first runs."),
    row(Works, "log.cleaner.enable", Bool, "true", "Whether compaction runs."),
    row(Works, "log.cleaner.backoff.ms", Long(0, LONG), "15000",
        "How long compaction rests when it has nothing to do.").live(),
    row(Works, "log.cleaner.dedupe.buffer.size", Long(1, LONG), "134217728",
        "Memory for compaction's table of keys."),
    row(Works, "max.request.partition.size.limit", Int(1, INT), "2000",
        "The most partitions in one page of a topic description."),
    row(Works, "replica.selector.class", SELECTORS, "",
        "With RackAwareReplicaSelector, consumers that set client.rack read from a replica there."),

    row(Refused("Penstock has no tiered storage, so every record would stay on local disks"),
        "remote.log.storage.system.enable", Bool, "false", "Turns on tiered storage."),
    row(Refused("Penstock cannot join a ZooKeeper cluster; copy the topics over instead"),
        "zookeeper.metadata.migration.enable", Bool, "false", "Migrates from ZooKeeper."),
    row(NO_PLUGINS, "create.topic.policy.class.name", Text, "", "A class that vets new topics."),
    row(NO_PLUGINS, "alter.config.policy.class.name", Text, "", "A class that vets settings."),
];
