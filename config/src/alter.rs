//! Validates and applies the changes that clients make to dynamic broker configuration, and to the
//! settings of topics, groups and client metrics subscriptions.

use std::collections::BTreeSet;

use penstock_core::protocol::CORDONED_LOG_DIRS;
use penstock_core::{ApiError, ErrorCode};

use super::setting::{Effect, Setting, UpdateMode, ValueType, items, suggestion};
use super::syntax::{ADDRESS_LIMITS, has_host_names};
use super::tls::DYNAMIC_LOCATIONS;
use super::{
    Overrides, Subscription, broker_table, client_metrics, group_table, ignored_table, topic_table,
};

/// The longest value that older versions of DescribeConfigs can carry.
const MAX_VALUE_BYTES: usize = i16::MAX as usize;

/// What a set of overrides belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Topic,
    Broker,
    Group,
    ClientMetrics,
}

/// An operation of IncrementalAlterConfigs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum AlterOp {
    Set,
    Delete,
    Append,
    Subtract,
}

impl TryFrom<i8> for AlterOp {
    type Error = ApiError;

    fn try_from(code: i8) -> Result<Self, ApiError> {
        match code {
            0 => Ok(Self::Set),
            1 => Ok(Self::Delete),
            2 => Ok(Self::Append),
            3 => Ok(Self::Subtract),
            _ => Err(ErrorCode::InvalidRequest.because(format!("{code} is not an operation"))),
        }
    }
}

impl Resource {
    fn find(self, key: &str) -> Option<&'static Setting> {
        match self.table() {
            Some((_, table)) => table.iter().find(|setting| setting.name == key),
            None => broker_table::ALL.get(key),
        }
    }

    /// What messages call the resource, and its settings. A broker's are in several tables.
    fn table(self) -> Option<(&'static str, &'static [Setting])> {
        match self {
            Self::Topic => Some(("topic", topic_table::SETTINGS)),
            Self::Group => Some(("group", group_table::SETTINGS)),
            Self::ClientMetrics => Some(("client metrics", client_metrics::SETTINGS)),
            Self::Broker => None,
        }
    }

    fn setting(self, key: &str) -> Result<&'static Setting, ApiError> {
        self.find(key).ok_or_else(|| invalid(self.unknown(key)))
    }

    fn unknown(self, key: &str) -> String {
        let key = &key[..key.floor_char_boundary(200)];
        if self == Self::Group && key.starts_with("streams.") {
            format!("{key} is for the Streams group protocol (KIP-1071), which Penstock lacks")
        } else if let Some((noun, table)) = self.table() {
            let behind = table.iter().find(|it| it.synonyms.iter().any(|(name, _)| *name == key));
            let hint = match behind {
                Some(setting) => format!("; did you mean {}?", setting.name),
                None => suggestion(key, table.iter().map(|setting| setting.name)),
            };
            format!("{key} is not a {noun} setting{hint}")
        } else if ignored_table::effect_of(key).is_some() || key.starts_with("listener.name.") {
            format!("{key} has no effect on Penstock, so it cannot be changed")
        } else {
            format!("{key} is not a broker setting{}", broker_suggestion(key))
        }
    }
}

/// Like [`suggestion`], for a key that was meant as a broker setting.
pub(super) fn broker_suggestion(key: &str) -> String {
    match topic_table::find(key).and_then(|topic| topic.synonyms.first()) {
        Some((name, _)) => format!("; did you mean {name}?"),
        None => suggestion(key, broker_table::ALL.keys().chain(ignored_table::JVM_ONLY).copied()),
    }
}

fn invalid(message: String) -> ApiError {
    ErrorCode::InvalidConfig.because(message)
}

fn check(setting: &Setting, value: &str) -> Result<(), ApiError> {
    if value.len() > MAX_VALUE_BYTES {
        return Err(invalid(format!("{} is longer than {MAX_VALUE_BYTES} bytes", setting.name)));
    }
    // The message quotes the value, so it is truncated to fit in a response.
    setting.check(value).map_err(|message| invalid(message.chars().take(2000).collect()))
}

pub fn validate_topic_overrides(overrides: &Overrides) -> Result<(), ApiError> {
    for (key, value) in overrides {
        check(Resource::Topic.setting(key)?, value)?;
    }
    super::remote::check_local_retention(overrides).map_err(invalid)?;
    let lag = |key| overrides.get(key).and_then(|value| value.trim().parse::<i64>().ok());
    match (lag("min.compaction.lag.ms"), lag("max.compaction.lag.ms")) {
        (Some(min), Some(max)) if min > max => Err(invalid(format!(
            "min.compaction.lag.ms cannot be {min}: it must be at most max.compaction.lag.ms, {max}"
        ))),
        _ => Ok(()),
    }
}

/// Validates the names and types of a group's settings. A broker checks their
/// [bounds](super::GroupDefaults::check_change).
pub fn validate_group_overrides(overrides: &Overrides) -> Result<(), ApiError> {
    overrides.iter().try_for_each(|(key, value)| check(Resource::Group.setting(key)?, value))
}

/// Validates a subscription. As in Kafka, an unknown key or an interval out of range is an invalid
/// request, and any other fault is an invalid setting.
pub fn validate_client_metrics(overrides: &Overrides) -> Result<(), ApiError> {
    let as_request = |error: ApiError| ErrorCode::InvalidRequest.because(error.message);
    for (key, value) in overrides {
        let setting = Resource::ClientMetrics.setting(key).map_err(as_request)?;
        let is_interval = key == client_metrics::INTERVAL && value.trim().parse::<i32>().is_ok();
        check(setting, value)
            .map_err(|error| if is_interval { as_request(error) } else { error })?;
    }
    Subscription::read(overrides).map(drop)
}

/// Validates the dynamic configuration of one broker, or with `cluster_wide` the defaults of all
/// brokers.
pub fn validate_broker_overrides(
    overrides: &Overrides,
    cluster_wide: bool,
) -> Result<(), ApiError> {
    for (key, value) in overrides {
        let for_listener = broker_table::without_listener_prefix(key).is_some();
        let setting = broker_table::find(key).map_or_else(|| Resource::Broker.setting(key), Ok)?;
        let is_location = DYNAMIC_LOCATIONS.contains(&setting.name) && *key == key.to_lowercase();
        let mode = if for_listener { UpdateMode::ReadOnly } else { setting.update_mode };
        let refusal = match mode {
            _ if is_location && (cluster_wide || !for_listener) => {
                "can change only for one broker and one listener, as listener.name.NAME.SETTING"
            }
            _ if key == ADDRESS_LIMITS && has_host_names(value) => {
                "takes only IP addresses while a broker runs: host names are looked up at its start"
            }
            _ if key == CORDONED_LOG_DIRS && cluster_wide => "can be set only for one broker",
            UpdateMode::ReadOnly if !is_location => {
                "cannot change while a broker runs: set it in the file and restart"
            }
            UpdateMode::ClusterWide if !cluster_wide => {
                "must be the same on all brokers: set it as a cluster-wide default or on a topic"
            }
            _ => {
                check(setting, value)?;
                continue;
            }
        };
        return Err(ErrorCode::InvalidRequest.because(format!("{key:.200} {refusal}")));
    }
    Ok(())
}

/// The overrides that result from a request's operations. The caller validates them.
pub fn alter_overrides<'a>(
    resource: Resource,
    current: &Overrides,
    operations: impl IntoIterator<Item = (&'a str, AlterOp, Option<&'a str>)>,
) -> Result<Overrides, ApiError> {
    let malformed = |message| Err(ErrorCode::InvalidRequest.because(message));
    let mut altered = current.clone();
    let mut seen = BTreeSet::new();
    for (key, operation, value) in operations {
        if !seen.insert(key) {
            return malformed(format!("{key:.200} is changed twice in one request"));
        }
        let value = match (operation, value) {
            (AlterOp::Delete, _) => {
                altered.remove(key);
                continue;
            }
            (_, None) => return malformed(format!("{key:.200} needs a value")),
            (AlterOp::Set, Some(value)) => value.into(),
            (_, Some(value)) => edit_list(resource.setting(key)?, current, operation, value)?,
        };
        altered.insert(key.into(), value);
    }
    Ok(altered)
}

fn edit_list(
    setting: &Setting,
    current: &Overrides,
    operation: AlterOp,
    operand: &str,
) -> Result<String, ApiError> {
    let name = setting.name;
    if setting.kind.value_type() != ValueType::List {
        return Err(invalid(format!("{name} is not a list, so it can only be set or deleted")));
    }
    let before = current.get(name).map(String::as_str).or(setting.default).unwrap_or_default();
    let (added, removed) = if operation == AlterOp::Append { (operand, "") } else { ("", operand) };
    let mut barred: BTreeSet<_> = items(removed).collect();
    let after = items(before).chain(items(added)).filter(|item| barred.insert(item));
    Ok(after.collect::<Vec<_>>().join(","))
}

/// The keys that are stored and described, but have no effect in this release.
pub fn overrides_without_effect(resource: Resource, overrides: &Overrides) -> Vec<&'static str> {
    let settings = overrides.keys().filter_map(|key| resource.find(key));
    let ignored = settings
        .filter(|setting| matches!(setting.effect, Effect::Unimplemented | Effect::Inapplicable));
    ignored.map(|setting| setting.name).collect()
}

/// Whether a key is a known setting whose value is no secret.
pub fn is_public_setting(key: &str) -> bool {
    [Resource::Topic, Resource::Group, Resource::ClientMetrics]
        .iter()
        .any(|it| it.find(key).is_some())
        || (broker_table::find(key).is_some() && !broker_table::is_secret(key))
}
