//! `penstock topic list`.

use anyhow::Result;
use penstock_client::units::show_size;
use penstock_client::{Client, Sizes, Topic};
use serde_json::{Value, json};

use crate::output::{Output, or_dash, table};

#[derive(clap::Args)]
pub struct Args {
    /// Include internal topics, such as __consumer_offsets
    #[arg(short, long)]
    all: bool,
}

/// A topic's size and health.
pub struct Summary<'a> {
    topic: &'a Topic,
    /// The total size of the leaders' replicas. `None` if any partition's size is unknown.
    pub size_bytes: Option<u64>,
    under_replicated: usize,
    offline: usize,
}

impl<'a> Summary<'a> {
    pub fn new(topic: &'a Topic, sizes: &Sizes) -> Self {
        let partitions = || topic.partitions.iter();
        Self {
            topic,
            size_bytes: partitions().map(|partition| sizes.of(partition)).sum(),
            under_replicated: partitions().filter(|one| one.is_under_replicated()).count(),
            offline: partitions().filter(|one| one.leader.is_none()).count(),
        }
    }

    pub fn health(&self) -> String {
        match (self.offline, self.under_replicated) {
            (0, 0) => "ok".into(),
            (0, short) => format!("{short} under-replicated"),
            (offline, 0) => format!("{offline} offline"),
            (offline, short) => format!("{offline} offline, {short} under-replicated"),
        }
    }

    pub fn json(&self) -> Value {
        json!({
            "name": self.topic.name,
            "id": self.topic.id.map(|id| id.to_string()),
            "internal": self.topic.is_internal,
            "partition_count": self.topic.partitions.len(),
            "replication_factor": self.topic.replication_factor(),
            "size_bytes": self.size_bytes,
            "under_replicated_count": self.under_replicated,
            "offline_count": self.offline,
        })
    }
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let mut cluster = client.metadata(None)?;
    cluster.topics.retain(|topic| args.all || !topic.is_internal);
    let sizes = client.sizes(cluster.partitions().map(|partition| &partition.id));
    let summaries: Vec<_> =
        cluster.topics.iter().map(|topic| Summary::new(topic, &sizes)).collect();
    let rows = summaries.iter().map(|summary @ Summary { topic, .. }| {
        [
            topic.name.clone(),
            topic.partitions.len().to_string(),
            topic.replication_factor().to_string(),
            or_dash(summary.size_bytes.map(show_size)),
            summary.health(),
        ]
    });
    output.show(
        &table(["TOPIC", ">PARTITIONS", ">REPLICAS", ">SIZE", "HEALTH"], rows),
        &json!({ "topics": Value::from_iter(summaries.iter().map(Summary::json)) }),
    )
}
