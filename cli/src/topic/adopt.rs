//! `penstock topic adopt`: lists the topics that the metadata has lost, or brings one back.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use penstock_client::units::{counted, show_size};
use penstock_client::{Adoption, Client, LostTopic};
use penstock_core::protocol::INTERNAL_TOPICS;
use serde_json::json;

use crate::config_changes::parse_setting;
use crate::confirmation::PlanFlags;
use crate::numbers::count_in;
use crate::output::{Output, cells, commas, table};

/// The topic's own settings are lost, so nothing may expire until the operator has chosen new ones.
const KEEP_EVERYTHING: [(&str, &str); 3] =
    [("retention.ms", "-1"), ("retention.bytes", "-1"), ("cleanup.policy", "delete")];
/// An internal topic is always compacted, or it would grow without end.
const COMPACT: [(&str, &str); 1] = [("cleanup.policy", "compact")];

#[derive(clap::Args)]
pub struct Args {
    /// The lost topic's name or id. Without it, the lost topics are listed
    #[arg(value_name = "TOPIC", allow_hyphen_values = true)]
    topic: Option<String>,
    /// Another name for the topic, as when a new topic has taken its own
    #[arg(long, requires = "topic")]
    name: Option<String>,
    /// How many partitions the topic had [default: up to the highest that was found]
    #[arg(short, long, value_name = "N", requires = "topic", value_parser = count_in(1..=i32::MAX))]
    partitions: Option<i32>,
    /// How many replicas each partition has [default: 3, or as many as hold one]
    #[arg(short, long, value_name = "N", requires = "topic", value_parser = count_in(1..=i16::MAX))]
    replication_factor: Option<i16>,
    /// A setting. Unless one says otherwise, no record expires or is compacted. May be repeated
    #[arg(short, long, value_name = "KEY=VALUE", requires = "topic", value_parser = parse_setting)]
    config: Vec<(String, String)>,
    #[command(flatten)]
    plan_flags: PlanFlags,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let all = client.lost_topics()?;
    let Some(wanted) = &args.topic else { return list(&all, output) };
    let named = all.iter().filter(|it| it.name == *wanted || it.id.to_string() == *wanted);
    let mut named = Vec::from_iter(named);
    // A topic's later partitions rejoin it, and any others of the same id need a new name.
    if matches!(named[..], [one, other] if one.id == other.id) {
        named.retain(|it| (it.known_partitions == 0) == args.name.is_some());
    }
    let lost = match named[..] {
        [lost] => lost,
        [] => bail!("no broker holds a lost topic {wanted}. `penstock topic adopt` lists them"),
        ref several => bail!(
            "several lost topics are named {wanted}. Give one of their ids: {}",
            commas(several.iter().map(|it| it.id))
        ),
    };
    let name = args.name.unwrap_or(lost.name.clone());
    let cluster = client.metadata(Some(&[&name]))?;
    let known = cluster.topic(&name);
    ensure!(
        lost.known_partitions == 0 || name == lost.name,
        "these are the last partitions of topic {}, so they cannot have another name",
        lost.name
    );
    ensure!(
        lost.known_partitions > 0 || known.is_none(),
        "a topic named {name} exists. Add --name with a new name"
    );
    let brokers = Vec::from_iter(cluster.brokers.iter().map(|broker| broker.id));
    let factor = args.replication_factor.map(|it| it as usize);
    let replicas =
        lost.assign(&brokers, args.partitions, factor.or(known.map(|it| it.replication_factor())))?;
    let mut configs = args.config;
    let defaults: &[_] =
        if INTERNAL_TOPICS.contains(&&*name) { &COMPACT } else { &KEEP_EVERYTHING };
    for &(key, value) in defaults.iter().filter(|_| lost.known_partitions == 0) {
        if configs.iter().all(|(given, _)| given != key) {
            configs.push((key.into(), value.into()));
        }
    }
    let adoption = Adoption { id: lost.id, name, replicas, configs };
    let question = format!(
        "Adopt {} as topic {}?",
        counted(adoption.replicas.len(), "partition"),
        adoption.name
    );
    if args.plan_flags.approve(output, &plan(lost, &adoption), Some(&question))? {
        client.adopt_topic(&adoption)?;
    }
    let Adoption { name, replicas, .. } = adoption;
    let json = json!({ "name": name, "replicas": replicas, "dry_run": args.plan_flags.dry_run });
    output.show(args.plan_flags.closing(&format!("Adopted topic {name}.")), &json)
}

fn plan(lost: &LostTopic, adoption: &Adoption) -> String {
    let rows = adoption.replicas.iter().map(|(index, replicas)| {
        let sizes = lost.sizes.get(index).cloned().unwrap_or_default();
        let size = show_size(sizes.values().copied().max().unwrap_or(0));
        cells([index, &size, &commas(sizes.keys()), &commas(replicas)])
    });
    let mut text = table([">Partition", ">Size", "Held by", "Replicas"], rows);
    if !adoption.configs.is_empty() {
        let settings = adoption.configs.iter().map(|(key, value)| format!("{key}={value}"));
        text += &format!("\n\nSettings: {}", Vec::from_iter(settings).join(", "));
    }
    text
}

fn list(all: &[LostTopic], output: Output) -> Result<()> {
    let holders = |it: &LostTopic| BTreeSet::from_iter(it.sizes.values().flatten().map(|it| *it.0));
    let rows = all.iter().map(|it| {
        cells([&it.name, &it.id, &it.sizes.len(), &show_size(it.bytes()), &commas(holders(it))])
    });
    let text = match all {
        [] => "The metadata knows every partition that the brokers hold.".into(),
        _ => table(["Topic", "Id", ">Lost partitions", ">Size", "Held by"], rows),
    };
    let topics = all.iter().map(|it| {
        let (id, partitions) = (it.id.to_string(), Vec::from_iter(it.sizes.keys()));
        json!({ "name": it.name, "id": id, "partitions": partitions, "bytes": it.bytes(), "brokers": holders(it) })
    });
    output.show(&text, &json!({ "topics": Vec::from_iter(topics) }))
}
