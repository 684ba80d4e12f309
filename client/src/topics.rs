//! Creating, growing and deleting topics.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::{CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest};
use penstock_core::protocol::RESTORE_TAG;
use penstock_core::tag_values::{Restoration, TagValue};

use crate::{Client, Error, Result, Topic, check, ignore_code, sole_result, text};

/// A topic to create. Whatever is unset takes the broker's default.
#[derive(Clone, Debug, Default)]
pub struct NewTopic {
    pub name: String,
    pub partitions: Option<i32>,
    pub replication_factor: Option<i16>,
    pub configs: Vec<(String, String)>,
}

impl Client {
    /// Creates a topic, and returns once the brokers' metadata shows it with its leaders.
    pub fn create_topic(&mut self, new: &NewTopic) -> Result<Topic> {
        let existed = self.refresh(Some(&[&new.name])).is_ok_and(|seen| !seen.topics.is_empty());
        let created = self
            .retry_change((!existed).then_some(ResponseError::TopicAlreadyExists), |client| {
                client.submit_topic(new, None, false)
            });
        match created {
            Err(error) if error.code() == Some(ResponseError::TopicAlreadyExists) => {
                Err(Error::TopicExists(new.name.clone()))
            }
            created => created.and_then(|()| self.await_partitions(&new.name, 0)),
        }
    }

    /// Creates a topic from objects that have been copied into the cluster's bucket.
    pub fn restore_topic(&mut self, new: &NewTopic, restoration: &Restoration) -> Result<Topic> {
        self.retry(|client| match client.refresh(Some(&[&new.name]))?.topics.pop() {
            // An earlier attempt has succeeded.
            Some(topic) if topic.id == Some(restoration.id) => Ok(()),
            _ => client.submit_topic(new, Some(restoration), false),
        })?;
        self.await_partitions(&new.name, 0)
    }

    /// Has the controller validate a new topic without creating it.
    pub fn check_topic(&mut self, new: &NewTopic) -> Result<()> {
        self.retry(|client| client.submit_topic(new, None, true))
    }

    fn submit_topic(
        &mut self,
        new: &NewTopic,
        restoration: Option<&Restoration>,
        validate_only: bool,
    ) -> Result<()> {
        let configs = new.configs.iter().map(|(key, value)| {
            CreatableTopicConfig::default().with_name(text(key)).with_value(Some(text(value)))
        });
        let topic = CreatableTopic::default()
            .with_name(text(&new.name))
            .with_num_partitions(new.partitions.unwrap_or(-1))
            .with_replication_factor(new.replication_factor.unwrap_or(-1))
            .with_configs(configs.collect())
            .with_unknown_tagged_fields(
                restoration.map(|it| (RESTORE_TAG, it.encode().into())).into_iter().collect(),
            );
        let request = CreateTopicsRequest::default()
            .with_topics(vec![topic])
            .with_validate_only(validate_only)
            .with_timeout_ms(self.broker_timeout_ms());
        let result = sole_result(self.call_controller(&request)?.topics, &new.name)?;
        let subject = format_args!("cannot create topic {}", new.name);
        check(result.error_code, result.error_message.as_ref(), subject)
    }

    /// Adds partitions until there are `count`.
    pub fn grow_topic(&mut self, name: &str, count: i32) -> Result<Topic> {
        let before = self.topic(name)?.partitions.len();
        self.retry_change(Some(ResponseError::InvalidPartitions), |client| {
            client.submit_growth(name, count, false)
        })?;
        self.await_partitions(name, before)
    }

    /// Has the controller validate more partitions without adding them.
    pub fn check_growth(&mut self, name: &str, count: i32) -> Result<()> {
        self.retry(|client| client.submit_growth(name, count, true))
    }

    fn submit_growth(&mut self, name: &str, count: i32, validate_only: bool) -> Result<()> {
        let topic = CreatePartitionsTopic::default().with_name(text(name)).with_count(count);
        let request = CreatePartitionsRequest::default()
            .with_topics(vec![topic.with_assignments(None)])
            .with_validate_only(validate_only)
            .with_timeout_ms(self.broker_timeout_ms());
        let result = sole_result(self.call_controller(&request)?.results, name)?;
        let subject = format_args!("cannot add partitions to topic {name}");
        check(result.error_code, result.error_message.as_ref(), subject)
    }

    pub fn delete_topic(&mut self, name: &str) -> Result<()> {
        let request = DeleteTopicsRequest::default()
            .with_topic_names(vec![text(name)])
            .with_timeout_ms(self.broker_timeout_ms());
        self.topic(name)?;
        self.retry(|client| {
            let result = sole_result(client.call_controller(&request)?.responses, name)?;
            let subject = format_args!("cannot delete topic {name}");
            let outcome = check(result.error_code, result.error_message.as_ref(), subject);
            // The topic existed a moment ago, so an attempt whose response was lost may have
            // deleted it.
            ignore_code(outcome, ResponseError::UnknownTopicOrPartition)
        })?;
        self.await_metadata(&[name], |seen| seen.topics.is_empty());
        Ok(())
    }

    /// Retries a change that is not idempotent. After an attempt whose response was lost, the error
    /// `repeated` means that the attempt succeeded.
    pub(crate) fn retry_change(
        &mut self,
        repeated: Option<ResponseError>,
        mut attempt: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let mut is_in_doubt = false;
        self.retry(|client| {
            let outcome = attempt(client);
            let harmless = repeated.filter(|_| is_in_doubt);
            is_in_doubt |= outcome.as_ref().is_err_and(Error::may_have_applied);
            match harmless {
                Some(code) => ignore_code(outcome, code),
                None => outcome,
            }
        })
    }

    /// Waits for the partitions from `first` on to appear, and briefly for their leaders.
    pub(crate) fn await_partitions(&mut self, name: &str, first: usize) -> Result<Topic> {
        self.await_metadata(&[name], |seen| {
            let mut added = seen.partitions().skip(first).peekable();
            added.peek().is_some() && added.all(|partition| partition.leader.is_some())
        });
        self.retry(|client| {
            let topic = client.refresh(Some(&[name]))?.topics.pop();
            let topic = topic.filter(|topic| topic.partitions.len() > first);
            topic.ok_or_else(|| Error::omitted(format_args!("the new partitions of {name}")))
        })
    }
}
