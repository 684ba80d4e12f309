//! Sends each partition's part of a request to its leader, and follows leader changes.

use std::collections::BTreeMap;

use kafka_protocol::messages::TopicName;
use penstock_core::NodeId;

use crate::metadata::topics_of;
use crate::{Client, Error, Result, TopicPartition, text};

/// A leader's result for each of its partitions.
type Outcomes<T> = BTreeMap<TopicPartition, Result<T>>;

impl Client {
    /// Calls `ask` with each leader and its partitions, and retries the partitions that fail with a
    /// retriable error.
    pub(crate) fn call_leaders<'a, T>(
        &mut self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
        mut ask: impl FnMut(&mut Self, NodeId, &[&'a TopicPartition]) -> Result<Outcomes<T>>,
    ) -> Result<BTreeMap<TopicPartition, T>> {
        let mut open: Vec<_> = partitions.into_iter().collect();
        let mut answers = BTreeMap::new();
        self.retry(|client| {
            let mut failures = Vec::new();
            for (leader, led) in client.by_leader(&open)? {
                let leaderless = || Error::Unavailable(format!("{} has no leader", led[0]));
                let response = leader.ok_or_else(leaderless).and_then(|id| ask(client, id, &led));
                let Ok(mut response) = response.map_err(|error| failures.push(error)) else {
                    continue;
                };
                for id in led {
                    match response.remove(id).unwrap_or_else(|| Err(Error::omitted(id))) {
                        Ok(answer) => drop(answers.insert(id.clone(), answer)),
                        Err(error) => failures.push(error),
                    }
                }
            }
            open.retain(|id| !answers.contains_key(*id));
            failures.into_iter().min_by_key(Error::is_retriable).map_or(Ok(()), Err)
        })?;
        Ok(answers)
    }

    fn by_leader<'a>(
        &mut self,
        partitions: &[&'a TopicPartition],
    ) -> Result<BTreeMap<Option<NodeId>, Vec<&'a TopicPartition>>> {
        let unknown = partitions.iter().filter(|id| !self.leaders.contains_key(id));
        let topics = topics_of(unknown.copied());
        if !topics.is_empty() {
            self.refresh(Some(&topics))?.require(&topics)?;
        }
        let mut shares = BTreeMap::<_, Vec<_>>::new();
        for id in partitions {
            shares.entry(self.leaders.get(id).copied()).or_default().push(*id);
        }
        Ok(shares)
    }
}

/// Nests an entry for each partition under its topic, as requests do.
pub(crate) fn by_topic<'a, P, T>(
    partitions: impl IntoIterator<Item = &'a TopicPartition>,
    mut entry: impl FnMut(&'a TopicPartition) -> P,
    topic: impl Fn(TopicName, Vec<P>) -> T,
) -> Vec<T> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    for id in partitions {
        topics.entry(&id.topic).or_default().push(entry(id));
    }
    topics.into_iter().map(|(name, entries)| topic(text(name), entries)).collect()
}
