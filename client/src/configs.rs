//! Reading and changing the settings of topics, brokers, groups and client metrics subscriptions.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResult;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{
    DescribeConfigsRequest, GetTelemetrySubscriptionsRequest, IncrementalAlterConfigsRequest,
    ListConfigResourcesRequest,
};
use kafka_protocol::protocol::Request;
use penstock_core::NodeId;
use penstock_core::protocol::config_resource::{BROKER, CLIENT_METRICS, GROUP, TOPIC};

use crate::{Client, Error, Result, check, sole_result, text};

const SET: i8 = 0;
const DELETE: i8 = 1;
const TOPICS_PER_REQUEST: usize = 500;

/// Whether a topic with this `cleanup.policy` is compacted, and neither expires nor can be trimmed.
pub fn is_compact_only(policy: &str) -> bool {
    policy.contains("compact") && !policy.contains("delete")
}

/// A key and its new value, or `None` to return the key to its default.
pub type ConfigChange = (String, Option<String>);

#[derive(Clone, Copy, Debug)]
pub enum Resource<'a> {
    Topic(&'a str),
    Broker(NodeId),
    /// The cluster-wide dynamic defaults of brokers. Only the settings that are set are described.
    Cluster,
    Group(&'a str),
    /// A client metrics subscription.
    ClientMetrics(&'a str),
}

/// Where a value comes from, in order of precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Default)]
pub enum Source {
    Topic,
    Group,
    ClientMetrics,
    Broker,
    Cluster,
    /// The broker's static configuration.
    File,
    #[default]
    Default,
}

impl Source {
    fn read(number: i8) -> Self {
        match number {
            1 => Self::Topic,
            2 => Self::Broker,
            3 => Self::Cluster,
            4 => Self::File,
            7 => Self::ClientMetrics,
            8 => Self::Group,
            _ => Self::Default,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Default)]
pub struct Config {
    pub name: String,
    pub source: Source,
    /// The value, or `None` for a sensitive setting.
    pub value: Option<String>,
    /// Whether the value is set on this resource itself, rather than inherited.
    pub is_override: bool,
    /// Whether changing the setting needs a restart.
    pub is_read_only: bool,
}

impl Config {
    /// Whether changing the value to `new`, or to the default for `None`, may delete records.
    pub fn may_delete_records(&self, new: Option<&str>) -> bool {
        let old = self.value.as_deref().unwrap_or_default();
        // A negative limit means no limit.
        let limit = |value: &str| value.parse().unwrap_or(u64::MAX);
        // A broker's settings are the defaults of its topics.
        match (self.name.strip_prefix("log.").unwrap_or(&self.name), new) {
            ("retention.ms" | "retention.bytes" | "cleanup.policy", None) => self.is_override,
            ("retention.ms" | "retention.bytes", Some(new)) => limit(new) < limit(old),
            ("cleanup.policy", Some(new)) => {
                new.split(',').any(|policy| !old.contains(policy.trim()))
            }
            _ => false,
        }
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(name) => write!(f, "topic {name}"),
            Self::Broker(id) => write!(f, "broker {id}"),
            Self::Cluster => write!(f, "the cluster"),
            Self::Group(id) => write!(f, "group {id}"),
            Self::ClientMetrics(name) => write!(f, "subscription {name}"),
        }
    }
}

impl Resource<'_> {
    /// The resource's type and name in requests.
    fn key(self) -> (i8, String) {
        match self {
            Self::Topic(name) => (TOPIC, name.into()),
            Self::Broker(id) => (BROKER, id.to_string()),
            Self::Cluster => (BROKER, String::new()),
            Self::Group(id) => (GROUP, id.into()),
            Self::ClientMetrics(name) => (CLIENT_METRICS, name.into()),
        }
    }

    fn description(self) -> DescribeConfigsRequest {
        let (kind, name) = self.key();
        let resource = DescribeConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(&name))
            .with_configuration_keys(None);
        DescribeConfigsRequest::default().with_resources(vec![resource])
    }

    pub(crate) fn read(self, results: Vec<DescribeConfigsResult>) -> Result<Vec<Config>> {
        let result = sole_result(results, self)?;
        check(result.error_code, result.error_message.as_ref(), self)?;
        let own_source = match self {
            Self::Topic(_) => Source::Topic,
            Self::Broker(_) => Source::Broker,
            Self::Cluster => Source::Cluster,
            Self::Group(_) => Source::Group,
            Self::ClientMetrics(_) => Source::ClientMetrics,
        };
        let configs = result.configs.iter().map(|config| Config {
            name: config.name.to_string(),
            value: config.value.as_deref().map(String::from),
            source: Source::read(config.config_source),
            is_override: Source::read(config.config_source) == own_source,
            is_read_only: config.read_only,
        });
        let mut configs: Vec<_> = configs.collect();
        configs.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(configs)
    }
}

impl Client {
    /// Describes every setting of a resource, in order of name.
    pub fn configs(&mut self, resource: Resource) -> Result<Vec<Config>> {
        let request = resource.description();
        self.retry(|client| resource.read(client.call_about(resource, &request)?.results))
    }

    /// Describes some settings of many topics, or all settings if there are no `keys`. A topic that
    /// has been deleted is left out.
    pub fn topic_configs(
        &mut self,
        topics: &[&str],
        keys: &[&str],
    ) -> Result<BTreeMap<String, Vec<Config>>> {
        let keys = (!keys.is_empty()).then(|| Vec::from_iter(keys.iter().map(|key| text(key))));
        let mut found = BTreeMap::new();
        for topics in topics.chunks(TOPICS_PER_REQUEST) {
            let all = topics.iter().flat_map(|name| Resource::Topic(name).description().resources);
            let resources = all.map(|all| all.with_configuration_keys(keys.clone()));
            let request = DescribeConfigsRequest::default().with_resources(resources.collect());
            self.retry(|client| {
                for result in client.call_any(&request)?.results {
                    if result.error_code != ResponseError::UnknownTopicOrPartition.code() {
                        let name = result.resource_name.to_string();
                        let configs = Resource::Topic(&name).read(vec![result])?;
                        found.insert(name, configs);
                    }
                }
                Ok(())
            })?;
        }
        Ok(found)
    }

    /// Names the groups that have settings of their own, or the subscriptions, in order. `like` is
    /// any resource of that type. Returns `None` if the cluster is too old to list them.
    pub fn config_resources(&mut self, like: Resource) -> Result<Option<Vec<String>>> {
        let request = ListConfigResourcesRequest::default().with_resource_types(vec![like.key().0]);
        let response = match self.retry(|client| client.call_any(&request)) {
            Err(Error::Unsupported { .. }) => return Ok(None),
            response => response?,
        };
        check(response.error_code, None, "cannot list what has settings")?;
        let names = response.config_resources.iter().map(|it| it.resource_name.to_string());
        Ok(Some(Vec::from_iter(BTreeSet::from_iter(names))))
    }

    /// Whether any broker asks clients for their metrics.
    pub fn has_client_telemetry(&mut self) -> Result<bool> {
        self.refresh(Some(&[]))?;
        match self.retry(|client| client.call_any(&GetTelemetrySubscriptionsRequest::default())) {
            Err(Error::Unsupported { .. }) => Ok(false),
            response => response.map(|_| true),
        }
    }

    /// Applies changes atomically.
    pub fn alter_configs(&mut self, resource: Resource, changes: &[ConfigChange]) -> Result<()> {
        self.submit_configs(resource, changes, false)?;
        self.await_propagation(|client, broker| {
            if matches!(resource, Resource::Broker(id) if id != broker) {
                return Ok(true);
            }
            let seen = resource.read(client.call(broker, &resource.description())?.results)?;
            Ok(changes.iter().all(|(key, value)| shows(&seen, key, value.as_deref())))
        });
        Ok(())
    }

    /// Has the broker validate changes without making them.
    pub fn check_configs(&mut self, resource: Resource, changes: &[ConfigChange]) -> Result<()> {
        self.submit_configs(resource, changes, true)
    }

    pub(crate) fn submit_configs(
        &mut self,
        resource: Resource,
        changes: &[ConfigChange],
        validate_only: bool,
    ) -> Result<()> {
        let configs = changes.iter().map(|(key, value)| {
            AlterableConfig::default()
                .with_name(text(key))
                .with_config_operation(if value.is_some() { SET } else { DELETE })
                .with_value(value.as_deref().map(text))
        });
        let (kind, name) = resource.key();
        let altered = AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(&name))
            .with_configs(configs.collect());
        let request = IncrementalAlterConfigsRequest::default()
            .with_resources(vec![altered])
            .with_validate_only(validate_only);
        self.retry(|client| {
            let response = match resource {
                // Any broker passes on a change for one that is down.
                Resource::Broker(id) if !client.refresh(Some(&[]))?.is_live(id) => {
                    client.call_any(&request)?
                }
                _ => client.call_about(resource, &request)?,
            };
            let result = sole_result(response.responses, resource)?;
            let subject = format_args!("cannot configure {resource}");
            check(result.error_code, result.error_message.as_ref(), subject)
        })
    }

    /// Sends a request about a resource. Only a broker itself knows its own settings.
    fn call_about<R: Request>(&mut self, resource: Resource, request: &R) -> Result<R::Response> {
        match resource {
            Resource::Broker(id) => {
                self.refresh(Some(&[]))?;
                self.call(id, request)
            }
            _ => self.call_any(request),
        }
    }
}

/// Whether `seen` reflects a change. Brokers may normalise a value, so spaces and case are ignored.
fn shows(seen: &[Config], key: &str, wanted: Option<&str>) -> bool {
    let plain = |value: &str| value.replace(' ', "").to_lowercase();
    match (seen.iter().find(|config| config.name == key && config.is_override), wanted) {
        (Some(own), Some(wanted)) => own.value.as_deref().is_none_or(|v| plain(v) == plain(wanted)),
        (own, wanted) => own.is_none() && wanted.is_none(),
    }
}
