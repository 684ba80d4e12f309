//! The sizes and offsets of partitions, asked of their leaders as `penstock topic` asks. An answer is
//! reused for long enough to bound what asking costs.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use penstock_client::{Bounds, TopicPartition};

use crate::http::cluster::Peers;

/// An answer is reused for this many times as long as it took, up to `MAX_AGE`.
const REUSE_FACTOR: u32 = 100;
const MAX_AGE: Duration = Duration::from_secs(30);

pub(crate) struct Measured {
    pub at: Instant,
    took: Duration,
    /// The size of each partition's leader, where that is known.
    pub sizes: BTreeMap<TopicPartition, u64>,
    /// The offsets are measured only for a single topic.
    pub bounds: BTreeMap<TopicPartition, Bounds>,
}

#[derive(Default)]
pub(crate) struct Sizes(Mutex<BTreeMap<Option<String>, Arc<Measured>>>);

impl Sizes {
    /// Measures one topic, or all. What cannot be measured is left out.
    pub fn of(&self, peers: &Peers, topic: Option<&str>) -> Arc<Measured> {
        let (key, lock) =
            (topic.map(String::from), || self.0.lock().expect("a panic ends the process"));
        lock().retain(|_, it| it.at.elapsed() < (it.took * REUSE_FACTOR).min(MAX_AGE));
        if let Some(recent) = lock().get(&key) {
            return recent.clone();
        }
        let (at, mut sizes, mut bounds) = (Instant::now(), BTreeMap::new(), BTreeMap::new());
        let mut measure = || -> Result<()> {
            let mut client = peers.client()?;
            let cluster = client.metadata(topic.as_ref().map(std::slice::from_ref))?;
            let found = client.sizes(cluster.partitions().map(|partition| &partition.id));
            sizes
                .extend(cluster.partitions().filter_map(|it| Some((it.id.clone(), found.of(it)?))));
            let answering =
                cluster.partitions().filter(|it| topic.is_some() && sizes.contains_key(&it.id));
            bounds.extend(client.online_bounds(answering)?);
            Ok(())
        };
        // A failure is not reused, since it took its time waiting and not working.
        let took = if measure().is_ok() { at.elapsed() } else { Duration::ZERO };
        let measured = Arc::new(Measured { at, took, sizes, bounds });
        lock().insert(key, measured.clone());
        measured
    }
}
