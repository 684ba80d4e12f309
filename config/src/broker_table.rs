//! The settings of a node, and the index that joins them with those derived from topic settings.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::setting::Effect::{Refused, Supported};
use super::setting::Kind::{self, AnyOf, Bool, Custom, Int, List, Long, OneOf, Secret, Text};
use super::setting::{INT, LONG, NO_PLUGINS, Setting, UNLIMITED, UpdateMode, row};
use super::syntax::{
    PROTOCOLS, parse_cpus, parse_endpoints, parse_listeners, parse_protocol_map, parse_voters,
};
use super::{groups, ignored_table, security_table, topic_table, transactions};

const BUCKET_URL: Kind = Kind::CustomText(
    "s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, az://CONTAINER/PREFIX or file:///PATH",
    |text| super::remote::parse_storage_url(text).is_some(),
);
const LISTENERS: Kind =
    Custom("a list of NAME://HOST:PORT", |text| parse_listeners(text).is_some());
pub(super) const RACK_SELECTOR: &str = "org.apache.kafka.common.replica.RackAwareReplicaSelector";
const SELECTORS: Kind = Custom(RACK_SELECTOR, |text| text.is_empty() || text == RACK_SELECTOR);
const PROTOCOL_MAP: Kind = Custom(
    "a list of NAME:PROTOCOL, with each name once and PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL as the protocol",
    |text| parse_protocol_map(text).is_some(),
);
const VOTERS: Kind =
    Custom("a list of ID@HOST:PORT with distinct ids", |text| parse_voters(text).is_some());
const ENDPOINTS: Kind = Custom("a list of HOST:PORT", |text| parse_endpoints(text).is_some());
const HTTP_ADDRESS: Kind =
    Custom("HOST:PORT, or empty", |text| text.is_empty() || super::Endpoint::parse(text).is_some());
const CPUS: Kind =
    Custom("a list of distinct CPUs and ranges, such as 0,2-3", |text| parse_cpus(text).is_some());

pub(super) static TABLES: &[&[Setting]] = &[
    SETTINGS,
    security_table::BY_LISTENER,
    security_table::SETTINGS,
    super::oauth::SETTINGS,
    groups::SETTINGS,
    transactions::SETTINGS,
    ignored_table::SETTINGS,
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
    // The prefix may contain dots, in a listener's name or in a mechanism's name from an
    // environment variable.
    let mut tails = rest.match_indices('.').map(|(dot, _)| &rest[dot + 1..]);
    let declared = tails.clone().find(|tail| ALL.contains_key(tail));
    declared.or(tails.clone().find(|tail| tail.starts_with("sasl."))).or(tails.next())
}

pub(super) fn is_secret(key: &str) -> bool {
    find(key).is_some_and(|setting| matches!(setting.kind, Kind::Secret))
}

/// Finds a setting by a key that may have a listener prefix.
pub(super) fn find(key: &str) -> Option<&'static Setting> {
    ALL.get(without_listener_prefix(key).unwrap_or(key))
}

/// The broker settings that give one topic setting's default. As in Kafka, only the first synonym
/// is dynamic, and only the last has a default value.
fn topic_defaults(topic: &'static Setting) -> impl Iterator<Item = Setting> {
    topic.synonyms.iter().enumerate().map(|(rank, &(name, factor))| {
        let mut setting = Setting { name, synonyms: &[], ..*topic };
        if rank > 0 {
            setting.update_mode = UpdateMode::ReadOnly;
        }
        if rank + 1 < topic.synonyms.len() {
            setting.default = None;
        }
        if let (Long(min, _), 2..) = (topic.kind, factor) {
            setting.kind = Int(min, INT);
            let default = setting.default.and_then(|default| default.parse::<i64>().ok());
            // The string is leaked once, into a table that lasts as long as the process.
            setting.default = default.map(|default| &*(default / factor).to_string().leak());
        }
        setting
    })
}

#[rustfmt::skip]
pub(super) static SETTINGS: &[Setting] = &[
    row(Supported, "process.roles", AnyOf(&["broker", "controller"]), "",
        "Whether this node is a broker, a controller, or both."),
    row(Supported, "node.id", Int(0, INT), "",
        "This node's number, unique in its cluster."),
    row(Supported, "broker.id", Int(-1, INT), "",
        "The older name of node.id."),
    row(Supported, "broker.rack", Text, "",
        "This broker's failure domain. Replica placement is rack-aware."),
    row(Supported, "log.dirs", List, "",
        "The directories that hold partitions. A properties file must set it."),
    row(Supported, "log.dir", Text, "",
        "Used when log.dirs is not set."),
    row(Supported, "cordoned.log.dirs", List, "",
        "The log directories that take no new replicas, by absolute path, or * for all. A broker whose directories are all cordoned also gives up its leaderships.").dynamic(),
    row(Supported, "metadata.log.dir", Text, "",
        "The directory that holds the cluster's metadata; by default the first of log.dirs."),
    row(Supported, "io.backend", OneOf(&["auto", "io_uring", "epoll"]), "auto",
        "What a node's threads wait in. With auto, a node uses io_uring unless the kernel refuses it. Penstock only."),
    row(Supported, "num.shards", Int(1, 1024), "",
        "How many shards to run; by default one for each usable core. Penstock only."),
    row(Supported, "shard.cpus", CPUS, "",
        "The CPUs to pin shards to, one shard each. Penstock only."),
    row(Supported, "shard.smt.siblings.enable", Bool, "true",
        "Whether shards use every hardware thread of a core. If false, a core has at most one shard. Penstock only."),
    row(Supported, "shard.irq.cpus.enable", Bool, "true",
        "Whether shards use the cores that serve the network cards' interrupts. Penstock only."),
    row(Supported, "shard.balance.enable", Bool, "true",
        "Whether partitions and connections move between shards by their load. Penstock only."),

    row(Supported, "listeners", LISTENERS, "PLAINTEXT://:9092",
        "Where this node accepts connections. An empty host means every interface."),
    row(Supported, "advertised.listeners", LISTENERS, "",
        "The addresses that clients and other nodes are told to connect to; by default the listener's host, or the fully qualified host name."),
    row(Supported, "listener.security.protocol.map", PROTOCOL_MAP,
        "PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL",
        "Each listener's protocol."),
    row(Supported, "inter.broker.listener.name", Text, "",
        "The listener that followers fetch from."),
    row(Supported, "security.inter.broker.protocol", OneOf(PROTOCOLS), "PLAINTEXT",
        "Names the listener that followers fetch from, when inter.broker.listener.name is not set."),
    row(Supported, "controller.listener.names", List, "",
        "The listeners that controllers are reached on."),
    row(Supported, "socket.request.max.bytes", Int(1, INT), "104857600",
        "The largest request. A larger one closes its connection."),
    row(Supported, "queued.max.request.bytes", Long(-1, LONG), "-1",
        "Memory for requests not yet handled, beyond which backpressure applies. It is always finite: -1 and 0 mean 32 MiB for each shard, up to a sixteenth of the memory, and at least 256 MiB or an eighth of the memory, whichever is less."),
    row(Supported, "max.connections", Int(0, INT), "2147483647",
        "The most client connections open at once.").dynamic(),
    row(Supported, "connections.max.idle.ms", Long(-1, LONG), "600000",
        "How long an idle connection stays open; -1 is no limit."),
    row(Supported, "socket.send.buffer.bytes", Int(-1, INT), "-1",
        "A socket's send buffer; -1 lets the kernel tune it."),
    row(Supported, "socket.receive.buffer.bytes", Int(-1, INT), "-1",
        "A socket's receive buffer; -1 lets the kernel tune it."),
    row(Supported, "socket.listen.backlog.size", Int(1, INT), "65535",
        "How many connections may wait to be accepted. The kernel caps this at net.core.somaxconn."),

    row(Supported, "auto.create.topics.enable", Bool, "true",
        "Whether a Metadata request for an unknown topic creates the topic."),
    row(Supported, "delete.topic.enable", Bool, "true",
        "Whether topics may be deleted."),
    row(Supported, "num.partitions", Int(1, INT), "1",
        "The partitions of a topic created without a count."),
    row(Supported, "default.replication.factor", Int(1, i16::MAX as i64), "3",
        "The replication factor of a topic created without one. Unless it is set, a cluster of \
         fewer brokers puts a replica on each."),
    row(Supported, "fetch.max.bytes", Int(1024, INT), "57671680",
        "The most that one fetch returns, unless its first batch is larger."),
    row(Supported, "fetch.send.path", OneOf(&["sendfile", "splice", "copy"]), "sendfile",
        "How records go from the page cache to a socket; sendfile and splice are zero-copy. Penstock only."),
    row(Supported, "num.cold.readers", Int(1, 256), "",
        "How many reads from the disk may run at once in each log directory, for lagging consumers and followers; by default half the shards, from 4 to 32. Penstock only."),
    row(Supported, "backfill.protection.enable", Bool, "true",
        "Whether reads for lagging consumers and followers run at a low priority, and their pages are evicted behind them. Penstock only."),
    row(Supported, "slow.request.threshold.ms", Long(0, LONG), "500",
        "A request that takes this long, besides the wait that it asked for, is logged. Penstock only."),
    row(Supported, "http.listener", HTTP_ADDRESS, "",
        "Where metrics and the console are served; 127.0.0.1:9644 without a properties file. Penstock only."),
    row(Supported, "https.listener", HTTP_ADDRESS, "",
        "Where the console is served over TLS, to users who log in. Penstock only."),
    row(Supported, "https.listener.name", Text, "",
        "The Kafka listener whose certificate and users https.listener takes; by default the first for clients that has TLS. Penstock only."),
    row(Supported, "schema.registry.url", Secret, "",
        "The schema registry by which the console decodes records. The URL may have USER:PASSWORD@ before its host. Penstock only."),
    row(Supported, "telemetry.max.bytes", Int(1, INT), "1048576",
        "The most metrics that a client may push at once, both compressed and decompressed."),
    row(Supported, "telemetry.max.series", Int(0, INT), "100000",
        "The most series of clients' metrics that a node holds. Penstock only."),
    row(Supported, "http.allowed.hosts", List, "",
        "Names besides this node's own that the console may be reached by. Penstock only."),
    row(Supported, "max.incremental.fetch.session.cache.slots", Int(0, INT), "1000",
        "The most fetch sessions kept at once."),
    row(Supported, "producer.id.expiration.ms", Int(1, INT), "86400000",
        "How long a partition keeps the state of an idle idempotent producer."),
    row(Supported, "producer.state.max.entries.per.shard", Long(1, LONG), "1000000",
        "How many producers a shard remembers, counted once for each partition. Penstock only."),
    row(Supported, "log.flush.offset.checkpoint.interval.ms", Int(0, INT), "60000",
        "How often recovery points are checkpointed."),
    row(Supported, "log.io.timeout.ms", Long(20, 86_400_000), "10000",
        "How long a write may take before its log directory counts as hung. Penstock only."),
    row(Supported, "log.scrub.interval.ms", Long(-1, LONG), "86400000",
        "How often each segment is read from the disk and verified; -1 is never. Penstock only."),
    row(Supported, "log.scrub.max.bytes.per.second", Long(1, LONG), "16777216",
        "The most that the scrub reads from the disk in a second. Penstock only."),

    row(Supported, "replica.lag.time.max.ms", Long(1, LONG), "30000",
        "How long a follower may stay behind before it leaves the ISR."),
    row(Supported, "replica.fetch.wait.max.ms", Int(0, INT), "500",
        "How long a follower's fetch waits for data."),
    row(Supported, "replica.fetch.min.bytes", Int(0, INT), "1",
        "How much data a follower's fetch waits for."),
    row(Supported, "replica.fetch.max.bytes", Int(0, INT), "1048576",
        "The most that a follower fetches of one partition at once."),
    row(Supported, "replica.fetch.response.max.bytes", Int(0, INT), "10485760",
        "The most that a follower fetches at once."),
    row(Supported, "replica.fetch.backoff.ms", Int(0, INT), "1000",
        "How long a follower waits after a failed fetch."),
    row(Supported, "leader.replication.throttled.rate", Long(0, LONG), UNLIMITED,
        "The replication throttle, in bytes a second, for what this broker sends as a leader.").dynamic(),
    row(Supported, "follower.replication.throttled.rate", Long(0, LONG), UNLIMITED,
        "The replication throttle, in bytes a second, for what this broker fetches as a follower.").dynamic(),
    row(Supported, "replica.alter.log.dirs.io.max.bytes.per.second", Long(0, LONG), UNLIMITED,
        "The throttle, in bytes a second, for moves between this broker's log directories.").dynamic(),
    row(Supported, "reassignment.yield.enable", Bool, "true",
        "Whether reassignments and moves between log directories slow down while they delay clients, unless they have a throttle of their own. Penstock only.").dynamic(),

    row(Supported, "controller.quorum.voters", VOTERS, "",
        "The initial voters, by id and address, and where to find controllers later."),
    row(Supported, "controller.quorum.bootstrap.servers", ENDPOINTS, "",
        "Where to find controllers when controller.quorum.voters is not set."),
    row(Supported, "controller.quorum.election.timeout.ms", Int(1, INT), "1000",
        "How long a voter goes without a leader before it starts an election."),
    row(Supported, "broker.session.timeout.ms", Int(1, INT), "3000",
        "How long a broker may go without a heartbeat before it is fenced."),
    row(Supported, "broker.heartbeat.interval.ms", Int(1, INT), "500",
        "How often a broker sends a heartbeat to the controller; at most 1000 unless broker.session.timeout.ms is set."),
    row(Supported, "auto.leader.rebalance.enable", Bool, "true",
        "Whether preferred leader election runs automatically."),
    row(Supported, "leader.imbalance.check.interval.seconds", Long(1, LONG), "300",
        "How often automatic preferred leader election runs."),
    row(Supported, "controlled.shutdown.enable", Bool, "true",
        "Whether a stopping broker does a controlled shutdown, which first moves leadership to other replicas."),
    row(Supported, "metadata.log.max.record.bytes.between.snapshots", Long(1, LONG), "20971520",
        "How much metadata log is written between two snapshots."),

    row(Supported, "log.retention.check.interval.ms", Long(1, LONG), "300000",
        "How often retention runs."),
    row(Supported, "log.initial.task.delay.ms", Long(0, LONG), "30000",
        "How long after start retention first runs."),
    row(Supported, "log.cleaner.enable", Bool, "true", "Whether compaction runs."),
    row(Supported, "log.cleaner.backoff.ms", Long(0, LONG), "15000",
        "How long compaction waits when it has nothing to do.").dynamic(),
    row(Supported, "log.cleaner.dedupe.buffer.size", Long(1, LONG), "134217728",
        "Memory for compaction's table of keys."),
    row(Supported, "max.request.partition.size.limit", Int(1, INT), "2000",
        "The most partitions in one DescribeTopicPartitions response."),
    row(Supported, "replica.selector.class", SELECTORS, "",
        "With RackAwareReplicaSelector, consumers that set client.rack fetch from a follower in that rack."),

    row(Supported, "remote.log.storage.system.enable", Bool, "false",
        "Lets topics use tiered storage. Set it on every broker."),
    row(Supported, "remote.log.storage.url", BUCKET_URL, "",
        "The bucket and the prefix of tiered storage, the same on every broker. Penstock only."),
    row(Supported, "remote.log.upload.interval.ms", Long(1, LONG), "600000",
        "The longest that a record of a tiered topic waits for its segment to close before it is uploaded. Penstock only."),
    row(Supported, "remote.log.cache.bytes", Long(-1, LONG), "-1",
        "Memory for records that were read from the bucket. -1 means 192 MiB for each shard, up to a sixteenth of the memory. Penstock only."),

    row(Refused("Penstock cannot join a ZooKeeper cluster; copy the topics over instead"),
        "zookeeper.metadata.migration.enable", Bool, "false", "Migrates from ZooKeeper."),
    row(NO_PLUGINS, "create.topic.policy.class.name", Text, "", "A class that validates new topics."),
    row(NO_PLUGINS, "alter.config.policy.class.name", Text, "", "A class that validates configuration changes."),
];
