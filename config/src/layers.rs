//! Resolves a setting's effective value, in Kafka's order of precedence: the topic's own value, the
//! broker's dynamic value, the cluster-wide dynamic value, the static value, and the default.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::IpAddr;

use super::setting::{Setting, UpdateMode, ValueType, Values};
use super::syntax::address_limits;
use super::tls::DYNAMIC_LOCATIONS;
use super::{
    GroupDefaults, Overrides, TopicConfig, broker_table, client_metrics, group_table, topic_table,
};

/// The layers of one broker's configuration, which supply the defaults of topics.
#[derive(Clone, Copy, Debug)]
pub struct Layers<'a> {
    /// This broker's dynamic configuration.
    pub node: &'a Overrides,
    /// The cluster-wide dynamic configuration.
    pub cluster: &'a Overrides,
    pub file: &'a Overrides,
}

/// The broker settings that dynamic configuration can change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DynamicConfig {
    /// The replication throttle of leaders in bytes a second, or `None` for no limit.
    pub leader_throttled_rate: Option<u64>,
    /// The replication throttle of followers in bytes a second, or `None` for no limit.
    pub follower_throttled_rate: Option<u64>,
    /// The throttle of moves between log directories in bytes a second, or `None` for no limit.
    pub log_dirs_throttled_rate: Option<u64>,
    pub reassignments_yield: bool,
    pub compaction_backoff_ms: u64,
    pub max_connections: usize,
    pub max_connections_per_address: usize,
    /// Overrides of `max_connections_per_address` for particular addresses.
    pub address_limits: BTreeMap<IpAddr, usize>,
}

/// Where a value comes from, numbered as in DescribeConfigs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum Source {
    Topic = 1,
    DynamicBroker = 2,
    DynamicDefault = 3,
    File = 4,
    Default = 5,
    ClientMetrics = 7,
    Group = 8,
}

impl Source {
    /// Whether the values are those of a topic, a group or a subscription, and not a broker's.
    fn is_own(self) -> bool {
        matches!(self, Self::Topic | Self::ClientMetrics | Self::Group)
    }
}

/// One setting as DescribeConfigs shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Described {
    pub name: Cow<'static, str>,
    /// The value, or `None` if it is unset or sensitive.
    pub value: Option<String>,
    pub source: Source,
    pub value_type: ValueType,
    pub doc: &'static str,
    pub read_only: bool,
    pub sensitive: bool,
    /// Every value that could apply to this setting, in order of precedence.
    pub synonyms: Vec<Synonym>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Synonym {
    pub name: &'static str,
    pub value: Option<String>,
    pub source: Source,
}

impl<'a> Layers<'a> {
    pub fn topic(&self, overrides: &Overrides) -> TopicConfig {
        TopicConfig::read(&TopicValues(&self.stack(overrides)))
    }

    pub fn dynamic(&self) -> DynamicConfig {
        let values = BrokerValues(&self.broker_stack());
        let rate = |name| values.optional(name).filter(|&rate| rate != i64::MAX as u64);
        DynamicConfig {
            leader_throttled_rate: rate("leader.replication.throttled.rate"),
            follower_throttled_rate: rate("follower.replication.throttled.rate"),
            log_dirs_throttled_rate: rate("replica.alter.log.dirs.io.max.bytes.per.second"),
            reassignments_yield: values.flag("reassignment.yield.enable"),
            compaction_backoff_ms: values.get("log.cleaner.backoff.ms"),
            max_connections: values.get("max.connections"),
            max_connections_per_address: values.get("max.connections.per.ip"),
            address_limits: address_limits(&values),
        }
    }

    pub fn describe_topic(&self, overrides: &Overrides) -> Vec<Described> {
        describe_table(topic_table::SETTINGS, &self.stack(overrides))
    }

    /// Describes a group's settings, with the values that are in force within the broker's bounds.
    pub fn describe_group(&self, overrides: &Overrides, broker: &GroupDefaults) -> Vec<Described> {
        let stack = [(Source::Group, overrides), (Source::File, self.file)];
        let mut described = describe_table(group_table::SETTINGS, &stack);
        for (setting, number) in described.iter_mut().zip(broker.numbers_in_force(overrides)) {
            setting.value = Some(number.to_string());
        }
        described
    }

    pub fn describe_broker(&self) -> Vec<Described> {
        let (stack, mut by_listener) = (self.broker_stack(), BTreeMap::new());
        for (source, values) in stack.into_iter().rev() {
            for (key, value) in values.iter().filter(|(key, _)| key.starts_with("listener.name.")) {
                let Some(setting) = broker_table::find(key) else { continue };
                let read_only = !DYNAMIC_LOCATIONS.contains(&setting.name);
                let described = describe(setting, Some(value.clone()), &[], read_only);
                by_listener
                    .insert(key, Described { name: key.clone().into(), source, ..described });
            }
        }
        describe_brokers(&stack).into_iter().chain(by_listener.into_values()).collect()
    }

    /// What DescribeConfigs shows for the broker with an empty name: only the cluster-wide dynamic
    /// values.
    pub fn describe_cluster(&self) -> Vec<Described> {
        let mut described = describe_brokers(&[(Source::DynamicDefault, self.cluster)]);
        described.retain(|setting| setting.source == Source::DynamicDefault);
        described
    }

    fn broker_stack(&self) -> [Layer<'a>; 3] {
        let Self { node, cluster, file } = *self;
        [(Source::DynamicBroker, node), (Source::DynamicDefault, cluster), (Source::File, file)]
    }

    fn stack(&self, topic: &'a Overrides) -> [Layer<'a>; 4] {
        let [node, cluster, file] = self.broker_stack();
        [(Source::Topic, topic), node, cluster, file]
    }
}

pub fn describe_client_metrics(overrides: &Overrides) -> Vec<Described> {
    describe_table(client_metrics::SETTINGS, &[(Source::ClientMetrics, overrides)])
}

fn describe_table(table: &'static [Setting], stack: &[Layer]) -> Vec<Described> {
    let describe_one = |setting| {
        let found: Vec<_> = candidates(setting, stack).collect();
        describe(setting, Some(winning_value(setting, found.first())), &found, false)
    };
    table.iter().map(describe_one).collect()
}

type Layer<'a> = (Source, &'a Overrides);

/// A value from one layer.
struct Candidate<'a> {
    name: &'static str,
    value: &'a str,
    /// The factor that converts the value to the topic setting's unit.
    factor: i64,
    source: Source,
}

/// A layer's value for a setting. A stored value that fails validation, as one from a later release
/// might, is skipped.
fn from_layer<'a>(setting: &Setting, factor: i64, layer: Layer<'a>) -> Option<Candidate<'a>> {
    let (source, values) = layer;
    let value = values.get(setting.name).filter(|value| setting.check(value).is_ok())?.trim();
    Some(Candidate { name: setting.name, value, factor, source })
}

fn by_default(setting: &Setting, factor: i64) -> Option<Candidate<'static>> {
    let value = setting.default?;
    Some(Candidate { name: setting.name, value, factor, source: Source::Default })
}

/// The values that the broker's layers have under any of `names`, in order of precedence.
fn broker_candidates<'a>(
    names: &'a [(&'static str, i64)],
    stack: &'a [Layer<'a>],
) -> impl Iterator<Item = Candidate<'a>> {
    let settings = || names.iter().map(|&(name, factor)| (&broker_table::ALL[name], factor));
    let layers = stack.iter().filter(|(source, _)| !source.is_own());
    let set = layers.flat_map(move |&layer| {
        settings().filter_map(move |(setting, factor)| from_layer(setting, factor, layer))
    });
    set.chain(settings().filter_map(|(setting, factor)| by_default(setting, factor)))
}

fn candidates<'a>(
    setting: &'static Setting,
    stack: &'a [Layer<'a>],
) -> impl Iterator<Item = Candidate<'a>> {
    let own = stack.iter().filter(|(source, _)| source.is_own());
    let own = own.filter_map(|&layer| from_layer(setting, 1, layer));
    own.chain(broker_candidates(setting.synonyms, stack))
}

fn winning_value(setting: &Setting, winner: Option<&Candidate>) -> String {
    let Some(winner) = winner else { return setting.default.unwrap_or_default().into() };
    match winner.value.parse::<i64>() {
        // A negative number means "no limit" in any unit.
        Ok(number @ 0..) => number.saturating_mul(winner.factor).to_string(),
        _ => winner.value.into(),
    }
}

fn describe_brokers(stack: &[Layer]) -> Vec<Described> {
    let describe_one = |setting: &Setting| {
        let alone = [(setting.name, 1)];
        let mut families = topic_table::SETTINGS.iter().map(|topic| topic.synonyms);
        let family = families.find(|names| names.iter().any(|(name, _)| *name == setting.name));
        let found: Vec<_> = broker_candidates(family.unwrap_or(&alone), stack).collect();
        let own = found.iter().find(|candidate| candidate.name == setting.name);
        let value = own.map(|candidate| candidate.value.into());
        let source = own.map_or(Source::Default, |candidate| candidate.source);
        let read_only = setting.update_mode == UpdateMode::ReadOnly;
        Described { source, ..describe(setting, value, &found, read_only) }
    };
    broker_table::ALL.values().map(describe_one).collect()
}

fn describe(
    setting: &Setting,
    value: Option<String>,
    found: &[Candidate],
    read_only: bool,
) -> Described {
    let value_type = setting.kind.value_type();
    let sensitive = value_type == ValueType::Password;
    let synonym = |candidate: &Candidate| Synonym {
        name: candidate.name,
        value: (!sensitive).then(|| candidate.value.into()),
        source: candidate.source,
    };
    Described {
        name: setting.name.into(),
        value: value.filter(|_| !sensitive),
        source: found.first().map_or(Source::Default, |winner| winner.source),
        value_type,
        doc: setting.doc,
        read_only,
        sensitive,
        synonyms: found.iter().map(synonym).collect(),
    }
}

struct TopicValues<'a>(&'a [Layer<'a>]);

impl Values for TopicValues<'_> {
    fn text(&self, name: &str) -> Option<String> {
        let setting = topic_table::find(name).expect("only declared settings are read");
        Some(winning_value(setting, candidates(setting, self.0).next().as_ref()))
    }
}

pub(super) struct BrokerValues<'a>(pub &'a [Layer<'a>]);

impl Values for BrokerValues<'_> {
    fn text(&self, name: &str) -> Option<String> {
        let names = [(broker_table::ALL[name].name, 1)];
        let winner = broker_candidates(&names, self.0).next()?;
        (!winner.value.is_empty()).then(|| winner.value.into())
    }
}

impl Default for TopicConfig {
    fn default() -> Self {
        Self::read(&TopicValues(&[]))
    }
}
