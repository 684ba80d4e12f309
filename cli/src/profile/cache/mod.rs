//! `penstock profile cache`.

mod text;
mod watch;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use penstock_core::protocol::MAX_NAME_BYTES;
use penstock_core::{Endpoint, NodeId};
use penstock_tuning::cache::{self, Query};

use crate::numbers::seconds;
use crate::output::Output;
use crate::remote::Remote;
use watch::watch;

const ROWS_SHOWN: usize = 40;

#[derive(clap::Args)]
pub struct Args {
    /// A log directory, Penstock's or Kafka's, to look at in place of a running cluster
    #[arg(conflicts_with_all = ["http", "broker"])]
    dir: Option<PathBuf>,
    /// One node's http.listener, to ask in place of the cluster at -b
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_http)]
    http: Option<Endpoint>,
    /// Profile only this broker, and not all of the cluster
    #[arg(long, value_name = "ID", conflicts_with = "http")]
    broker: Option<i32>,
    /// List only this topic's partitions
    #[arg(long)]
    topic: Option<String>,
    /// List every topic and partition, as --json does
    #[arg(long)]
    all: bool,
    /// The longest to wait for the commits from which the groups' read rates are measured
    #[arg(long, value_name = "TIME", default_value = "90s", value_parser = seconds)]
    watch: Duration,
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    output: Output,
}

fn parse_http(text: &str) -> Result<Endpoint, &'static str> {
    let address = Endpoint::parse(text.trim_start_matches("http://").trim_end_matches('/'));
    address.filter(|address| !address.host.is_empty()).ok_or("it must be HOST:PORT")
}

pub fn run(args: Args) -> Result<()> {
    let output = args.output;
    let limit = if args.all || output.json { usize::MAX } else { ROWS_SHOWN };
    let topic = args.topic.as_deref();
    ensure!(
        topic.is_none_or(|topic| topic.len() <= MAX_NAME_BYTES),
        "--topic is longer than the {MAX_NAME_BYTES} bytes that a topic's name may have"
    );
    let mut report = match (&args.dir, &args.http) {
        (Some(dir), _) => {
            let mut report = cache::scan_directory(dir)?;
            report.narrow(topic, limit);
            report
        }
        (None, Some(address)) => {
            penstock_host::catch_interrupts()?;
            watch(args.watch, || cache::fetch_report(address, topic, limit, args.remote.timeout))?
        }
        (None, None) => {
            let (mut client, query) = (
                args.remote.connect()?,
                Query { topic: args.topic.clone(), limit, is_repeated: false },
            );
            penstock_host::catch_interrupts()?;
            watch(args.watch, || {
                cache::cluster_report(&mut client, args.broker.map(NodeId), &query)
            })?
        }
    };
    if let Some(topic) = topic {
        let is_complete = report.nodes.iter().all(|node| node.error.is_none());
        ensure!(
            report.partition_count > 0 || !is_complete,
            "there is no partition of topic {topic} here"
        );
    }
    report.partitions.retain(|partition| partition.size_bytes > 0 || limit == usize::MAX);
    output.show(&text::text(&report, limit), &serde_json::to_value(&report)?)
}
