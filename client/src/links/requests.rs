//! The requests about links, which are Penstock's own tagged fields in Kafka's requests.

use std::collections::BTreeMap;

use bytes::Bytes;
use kafka_protocol::ResponseError::{DuplicateResource, ResourceNotFound};
use kafka_protocol::messages::{DescribeClusterRequest, IncrementalAlterConfigsRequest};
use penstock_core::link_messages::{
    DescribedTopic, LinkAction, LinkAnswer, LinkChange, LinkQuery, LinkedLogReport, Links,
};
use penstock_core::protocol::LINK_TAG;
use penstock_core::tag_values::TagValue;
use penstock_core::{ApiError, NodeId};

use crate::{Client, Error, Result, TopicPartition};

fn answer(mut fields: BTreeMap<i32, Bytes>) -> Result<LinkAnswer> {
    let outcome = fields.remove(&LINK_TAG).and_then(|it| Result::<_, ApiError>::decode(&it));
    let outcome =
        outcome.ok_or_else(|| Error::Invalid("the cluster has no cluster links".into()))?;
    outcome.map_err(
        |ApiError { code, message }| match kafka_protocol::ResponseError::try_from_code(code.into())
        {
            Some(code) => Error::Refused { code, message },
            None => Error::Invalid(message),
        },
    )
}

impl Client {
    pub fn change_link(&mut self, name: &str, action: LinkAction) -> Result<()> {
        let repeated = match action {
            LinkAction::Create(..) => Some(DuplicateResource),
            LinkAction::Delete => Some(ResourceNotFound),
            _ => None,
        };
        let change = LinkChange { name: name.into(), action }.encode().into();
        let request =
            IncrementalAlterConfigsRequest::default().with_unknown_tagged_field(LINK_TAG, change);
        self.retry(|client| client.describe_links(None))?;
        self.retry_change(repeated, |client| {
            answer(client.call_any(&request)?.unknown_tagged_fields).map(drop)
        })?;
        // The broker that took the change has applied it, and the others are to show the same.
        let comparable = |mut links: Links| {
            let link = links.links.remove(name).map(|it| (it.state, it.options));
            links.topics.retain(|_, it| it.link.is_promoted);
            (link, links.topics.len())
        };
        if let Ok(changed) = self.describe_links(None).map(comparable) {
            self.await_propagation(|client, broker| {
                Ok(comparable(client.describe_links(Some(broker))?) == changed)
            });
        }
        Ok(())
    }

    /// Asks one broker or any, without retries.
    pub(super) fn query_links(
        &mut self,
        broker: Option<NodeId>,
        query: &LinkQuery,
    ) -> Result<LinkAnswer> {
        let request = DescribeClusterRequest::default()
            .with_unknown_tagged_field(LINK_TAG, query.encode().into());
        let response = match broker {
            Some(broker) => self.call(broker, &request),
            None => self.call_any(&request),
        };
        answer(response?.unknown_tagged_fields)
    }

    pub(super) fn describe_links(&mut self, broker: Option<NodeId>) -> Result<Links> {
        match self.query_links(broker, &LinkQuery::Describe)? {
            LinkAnswer::Described(links) => Ok(links),
            _ => Err(Error::omitted("the links")),
        }
    }

    /// What the leaders of these topics' partitions report, as far as they answer.
    pub(super) fn linked_logs(
        &mut self,
        topics: &BTreeMap<String, DescribedTopic>,
    ) -> BTreeMap<TopicPartition, LinkedLogReport> {
        let ids = topics.iter().flat_map(|(name, it)| {
            (0..it.stops.len() as i32).map(|index| TopicPartition::new(name, index))
        });
        let dirs = self.log_dirs_with(&Vec::from_iter(ids)).into_values().flatten().flatten();
        // A leader that has been replaced may not know that yet, and has got no further than its successor.
        let mut reports = Vec::from_iter(dirs.flat_map(|dir| dir.linked_logs));
        reports.sort_by_key(|(_, report)| (report.is_final, report.copied));
        reports.into_iter().collect()
    }
}
