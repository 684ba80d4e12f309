//! `penstock topic list`.

use anyhow::Result;
use penstock_client::units::show_size;
use penstock_client::{Client, Sizes, Topic};
use serde_json::json;

use crate::output::{Output, cells, or_dash, table};

#[derive(clap::Args)]
pub struct Args {
    /// Include internal topics, such as __consumer_offsets
    #[arg(short, long)]
    all: bool,
}

/// A topic's size and health.
#[derive(serde::Serialize)]
pub struct Summary<'a> {
    name: &'a str,
    pub id: Option<String>,
    internal: bool,
    partition_count: usize,
    replication_factor: usize,
    /// The total size of the leaders' replicas. `None` if any partition's size is unknown.
    pub size_bytes: Option<u64>,
    under_replicated_count: usize,
    offline_count: usize,
}

impl<'a> Summary<'a> {
    pub fn new(topic: &'a Topic, sizes: &Sizes) -> Self {
        let partitions = || topic.partitions.iter();
        Self {
            name: &topic.name,
            id: topic.id.map(|id| id.to_string()),
            internal: topic.is_internal,
            partition_count: topic.partitions.len(),
            replication_factor: topic.replication_factor(),
            size_bytes: partitions().map(|partition| sizes.of(partition)).sum(),
            under_replicated_count: partitions().filter(|one| one.is_under_replicated()).count(),
            offline_count: partitions().filter(|one| one.leader.is_none()).count(),
        }
    }

    pub fn health(&self) -> String {
        match (self.offline_count, self.under_replicated_count) {
            (0, 0) => "ok".into(),
            (0, short) => format!("{short} under-replicated"),
            (offline, 0) => format!("{offline} offline"),
            (offline, short) => format!("{offline} offline, {short} under-replicated"),
        }
    }
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let mut cluster = client.metadata(None)?;
    cluster.topics.retain(|topic| args.all || !topic.is_internal);
    let sizes = client.sizes(cluster.partitions().map(|partition| &partition.id));
    let summaries: Vec<_> =
        cluster.topics.iter().map(|topic| Summary::new(topic, &sizes)).collect();
    let rows = summaries.iter().map(|one| {
        let size = or_dash(one.size_bytes.map(show_size));
        cells([&one.name, &one.partition_count, &one.replication_factor, &size, &one.health()])
    });
    let text = table(["TOPIC", ">PARTITIONS", ">REPLICAS", ">SIZE", "HEALTH"], rows);
    output.show(&text, &json!({ "topics": summaries }))
}
