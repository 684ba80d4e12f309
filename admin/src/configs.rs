//! Reading and changing the settings of topics and brokers.

use std::collections::BTreeMap;
use std::fmt;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResult;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{DescribeConfigsRequest, IncrementalAlterConfigsRequest};
use kafka_protocol::protocol::Request;
use penstock_core::NodeId;

use crate::error::check;
use crate::{Client, Error, Result, text};

const SET: i8 = 0;
const DELETE: i8 = 1;
const TOPICS_PER_REQUEST: usize = 500;

#[derive(Clone, Copy, Debug)]
pub enum Resource<'a> {
    Topic(&'a str),
    Broker(NodeId),
}

#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    /// Secrets have none.
    pub value: Option<String>,
    /// Set on this very resource, and not inherited.
    pub is_override: bool,
}

impl Config {
    /// Whether a topic may keep less under this new value, or with `None` under the default.
    pub fn may_delete_records(&self, new: Option<&str>) -> bool {
        let old = self.value.as_deref().unwrap_or_default();
        // A negative limit is none.
        let limit = |value: &str| value.parse().unwrap_or(u64::MAX);
        match (self.name.as_str(), new) {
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
        }
    }
}

impl Resource<'_> {
    /// Its type and name on the wire.
    fn key(self) -> (i8, String) {
        match self {
            Self::Topic(name) => (2, name.into()),
            Self::Broker(id) => (4, id.to_string()),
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

    fn read(self, result: Option<DescribeConfigsResult>) -> Result<Vec<Config>> {
        let result = result.ok_or_else(|| Error::omitted(self))?;
        check(result.error_code, result.error_message.as_ref(), self)?;
        let own_source = if let Self::Topic(_) = self { 1 } else { 2 };
        let configs = result.configs.iter().map(|config| Config {
            name: config.name.to_string(),
            value: config.value.as_deref().map(String::from),
            is_override: config.config_source == own_source,
        });
        let mut configs: Vec<_> = configs.collect();
        configs.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(configs)
    }
}

impl Client {
    /// Every setting, in order of name.
    pub fn configs(&mut self, resource: Resource) -> Result<Vec<Config>> {
        let request = resource.description();
        self.retry(|client| resource.read(client.call_about(resource, &request)?.results.pop()))
    }

    /// Some settings of many topics, by topic. One that has been deleted is left out.
    pub fn topic_configs(
        &mut self,
        topics: &[&str],
        keys: &[&str],
    ) -> Result<BTreeMap<String, Vec<Config>>> {
        let keys = Some(keys.iter().map(|key| text(key)).collect::<Vec<_>>());
        let mut found = BTreeMap::new();
        for topics in topics.chunks(TOPICS_PER_REQUEST) {
            let all = topics.iter().flat_map(|name| Resource::Topic(name).description().resources);
            let resources = all.map(|all| all.with_configuration_keys(keys.clone()));
            let request = DescribeConfigsRequest::default().with_resources(resources.collect());
            self.retry(|client| {
                for result in client.call_any(&request)?.results {
                    if result.error_code != ResponseError::UnknownTopicOrPartition.code() {
                        let name = result.resource_name.to_string();
                        let configs = Resource::Topic(&name).read(Some(result))?;
                        found.insert(name, configs);
                    }
                }
                Ok(())
            })?;
        }
        Ok(found)
    }

    /// Sets each key, or where it has no value returns it to its default. All change or none does.
    pub fn alter_configs(
        &mut self,
        resource: Resource,
        changes: &[(String, Option<String>)],
    ) -> Result<()> {
        self.submit_configs(resource, changes, false)?;
        self.settle(|client, broker| {
            if matches!(resource, Resource::Broker(id) if id != broker) {
                return Ok(true);
            }
            let seen =
                resource.read(client.call(broker, &resource.description())?.results.pop())?;
            Ok(seen.iter().all(|config| shows(config, changes)))
        });
        Ok(())
    }

    /// Has the broker validate changes without making them.
    pub fn check_configs(
        &mut self,
        resource: Resource,
        changes: &[(String, Option<String>)],
    ) -> Result<()> {
        self.submit_configs(resource, changes, true)
    }

    fn submit_configs(
        &mut self,
        resource: Resource,
        changes: &[(String, Option<String>)],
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
            let result = client.call_about(resource, &request)?.responses.pop();
            let result = result.ok_or_else(|| Error::omitted(resource))?;
            let subject = format_args!("cannot configure {resource}");
            check(result.error_code, result.error_message.as_ref(), subject)
        })
    }

    /// A broker alone knows its own settings.
    fn call_about<R: Request>(&mut self, resource: Resource, request: &R) -> Result<R::Response> {
        match resource {
            Resource::Topic(_) => self.call_any(request),
            Resource::Broker(id) => {
                self.refresh(Some(&[]))?;
                self.call(id, request)
            }
        }
    }
}

/// Brokers may respell a value, so spaces and case do not count.
fn shows(config: &Config, changes: &[(String, Option<String>)]) -> bool {
    let plain = |value: &str| value.replace(' ', "").to_lowercase();
    match changes.iter().find(|(key, _)| *key == config.name) {
        None => true,
        Some((_, None)) => !config.is_override,
        Some((_, Some(wanted))) => {
            config.is_override && config.value.as_deref().is_none_or(|v| plain(v) == plain(wanted))
        }
    }
}
