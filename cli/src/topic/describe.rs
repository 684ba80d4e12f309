//! `penstock topic describe`.

use anyhow::Result;
use penstock_client::units::show_size;
use penstock_client::{Client, Resource};
use penstock_config::REMOTE_STORAGE;
use serde_json::{Value, json};

use super::list::Summary;
use crate::config_changes::setting_text;
use crate::output::{Output, cells, commas, labelled_present, or_dash, table};

#[derive(clap::Args)]
pub struct Args {
    name: String,
    /// Show inherited settings too, and not only the topic's own
    #[arg(short, long)]
    all: bool,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let topic = client.topic(&args.name)?;
    let mut configs = client.configs(Resource::Topic(&topic.name))?;
    let is_tiered = configs.iter().any(|it| {
        it.name == REMOTE_STORAGE
            && it.value.as_deref().is_some_and(|it| it.trim().eq_ignore_ascii_case("true"))
    });
    let ids = topic.partitions.iter().map(|partition| &partition.id);
    let remote_logs = if is_tiered { client.remote_logs(ids) } else { Default::default() };
    configs.retain(|config| args.all || config.is_override);
    let sizes = client.sizes(topic.partitions.iter().map(|partition| &partition.id));
    let bounds = client.online_bounds(&topic.partitions)?;
    let summary = Summary::new(&topic, &sizes);
    let partitions =
        || topic.partitions.iter().map(|one| (one, bounds.get(&one.id), sizes.of(one)));

    let mut sections = vec![labelled_present([
        ("Topic", Some(topic.name.clone())),
        ("Id", summary.id.clone()),
        ("Partitions", Some(topic.partitions.len().to_string())),
        ("Replication factor", Some(topic.replication_factor().to_string())),
        ("Size", summary.size_bytes.map(show_size)),
        ("Health", Some(summary.health())),
    ])];
    let rows = partitions().map(|(one, log, size)| {
        let (leader, size) = (or_dash(one.leader), or_dash(size.map(show_size)));
        let (start, end) = (or_dash(log.map(|log| log.start)), or_dash(log.map(|log| log.end)));
        cells([
            &one.id.index,
            &leader,
            &commas(&one.replicas),
            &commas(&one.isr),
            &start,
            &end,
            &size,
        ])
    });
    sections
        .push(table([">PARTITION", ">LEADER", "REPLICAS", "ISR", ">START", ">END", ">SIZE"], rows));
    if !remote_logs.is_empty() {
        let rows = remote_logs.iter().map(|(id, it)| {
            cells([
                &id.index,
                &show_size(it.bytes),
                &it.local_start,
                &it.pending_records,
                &or_dash(it.failure.as_ref()),
            ])
        });
        sections.push(table(
            [">PARTITION", ">IN-BUCKET", ">LOCAL-START", ">TO-UPLOAD", "UPLOAD FAILURE"],
            rows,
        ));
    }
    if !configs.is_empty() {
        let rows = configs.iter().map(|config| {
            let value = config.value.as_deref().map(|value| setting_text(&config.name, value));
            let source = if config.is_override { "topic" } else { "inherited" };
            [config.name.clone(), or_dash(value), source.into()]
        });
        sections.push(table(["SETTING", "VALUE", "SOURCE"], rows));
    }

    let mut json = json!(summary);
    json["partitions"] = Value::from_iter(partitions().map(|(one, log, size)| {
        let mut partition = json!({
            "partition": one.id.index,
            "leader": one.leader,
            "replicas": one.replicas,
            "isr": one.isr,
            "start_offset": log.map(|log| log.start),
            "end_offset": log.map(|log| log.end),
            "size_bytes": size,
        });
        if let Some(it) = remote_logs.get(&one.id) {
            partition["remote"] = json!({
                "size_bytes": it.bytes,
                "local_start_offset": it.local_start,
                "pending_records": it.pending_records,
                "upload_failure": it.failure,
            });
        }
        partition
    }));
    json["configs"] =
        Value::from_iter(configs.into_iter().map(|config| (config.name, config.value)));
    output.show(&sections.join("\n\n"), &json)
}
