//! `penstock topic restore`: brings a tiered topic back from its bucket, at the same offsets.

use anyhow::{Context, Result, bail, ensure};
use penstock_client::units::{counted, show_size};
use penstock_client::{Client, NewTopic, Resource};
use penstock_config::{REMOTE_STORAGE, STORAGE_URL, parse_storage_url};
use penstock_core::tag_values::Restoration;
use penstock_core::{TopicId, Uuid};
use penstock_remote::{Backup, Remote};
use penstock_server::bucket;
use serde_json::json;
use url::Url;

use crate::config_changes::parse_setting;
use crate::confirmation::PlanFlags;
use crate::numbers::count_in;
use crate::output::{Output, cells, commas, table};

#[derive(clap::Args)]
pub struct Args {
    /// The topic's name in the cluster that uploaded it
    #[arg(value_name = "NAME")]
    topic: String,
    /// That cluster's remote.log.storage.url
    #[arg(long, value_name = "URL", value_parser = url)]
    from: Url,
    /// The topic's id, if the bucket has several topics of that name
    #[arg(long, allow_hyphen_values = true)]
    id: Option<String>,
    /// Another name for the topic
    #[arg(long)]
    name: Option<String>,
    /// How many replicas each partition has [default: the cluster's]
    #[arg(short, long, value_name = "N", value_parser = count_in(1..=i16::MAX))]
    replication_factor: Option<i16>,
    /// A setting, in place of the topic's own. May be repeated
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = parse_setting)]
    config: Vec<(String, String)>,
    #[command(flatten)]
    plan_flags: PlanFlags,
}

fn url(text: &str) -> Result<Url> {
    parse_storage_url(text).context("it must begin with s3://, gs://, az:// or file:///")
}

fn open(url: &Url, cluster_id: &str) -> Result<Remote> {
    Ok(Remote::new(
        bucket::open(url, Some(cluster_id), 2).with_context(|| format!("cannot use {url}"))?,
    ))
}

/// The backup, and the part of the bucket that has it.
fn find(args: &Args) -> Result<(Remote, Backup)> {
    let Args { topic, from, id, .. } = args;
    let clusters =
        bucket::open(from, None, 1).with_context(|| format!("cannot use {from}"))?.list("")?;
    let mut found = Vec::new();
    for cluster in clusters {
        let remote = open(from, &cluster)?;
        let is_wanted = |it: &TopicId| id.as_ref().is_none_or(|id| *id == it.to_string());
        for candidate in remote.topic_ids()?.into_iter().filter(is_wanted) {
            let backup = remote.backup(candidate, topic).with_context(|| {
                format!("cannot read the topic with id {candidate}. To read only another, add --id")
            })?;
            found.extend(backup.map(|backup| (cluster.clone(), backup)));
        }
    }
    match &found[..] {
        [(cluster, backup)] => Ok((open(from, cluster)?, backup.clone())),
        [] => {
            bail!("{from} has no topic {topic}{}", if id.is_some() { " with that id" } else { "" })
        }
        several => bail!(
            "{from} has several topics named {topic}. Add --id with one of {}",
            commas(several.iter().map(|(cluster, it)| format!("{} (cluster {cluster})", it.id)))
        ),
    }
}

/// The part of the bucket that belongs to the cluster.
fn own_bucket(client: &mut Client) -> Result<Remote> {
    let cluster = client.metadata(Some(&[]))?;
    let broker = cluster.brokers.first().context("the cluster has no broker")?.id;
    let configs = client.configs(Resource::Broker(broker))?;
    let set = configs.into_iter().find(|it| it.name == STORAGE_URL).and_then(|it| it.value);
    let set = set.as_deref().and_then(|text| parse_storage_url(text.trim()));
    open(
        &set.with_context(|| format!("broker {broker} has no {STORAGE_URL}"))?,
        &cluster.cluster_id.context("the cluster has no id")?,
    )
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let name = args.name.clone().unwrap_or(args.topic.clone());
    ensure!(
        client.metadata(Some(&[&name]))?.topic(&name).is_none(),
        "a topic named {name} exists. Add --name with a new name"
    );
    let (source, backup) = find(&args)?;
    let mut configs = backup.topic.overrides.clone();
    // A throttle names the other cluster's brokers.
    configs.retain(|key, _| !key.ends_with(".throttled.replicas"));
    configs.extend(args.config.into_iter().chain([(REMOTE_STORAGE.into(), "true".into())]));
    let new = NewTopic {
        name: name.clone(),
        partitions: Some(backup.topic.partitions as i32),
        replication_factor: args.replication_factor,
        configs: configs.into_iter().collect(),
    };
    client.check_topic(&new)?;
    let target = own_bucket(client)?;

    let heads = backup.heads();
    let partitions = Vec::from_iter((0..backup.topic.partitions as i32).map(|index| {
        let head = heads.get(&index).copied().unwrap_or_default();
        (index, head.start.max(head.all.base), head.start.max(head.all.end), head.all.bytes)
    }));
    let rows = partitions
        .iter()
        .map(|(index, start, end, bytes)| cells([index, start, end, &show_size(*bytes)]));
    let settings = Vec::from_iter(new.configs.iter().map(|(key, value)| format!("{key}={value}")));
    let plan = format!(
        "{}\n\nSettings: {}",
        table([">PARTITION", ">START", ">END", ">SIZE"], rows),
        settings.join(", ")
    );
    let question = format!(
        "Copy {} into this cluster's bucket, as topic {name}?",
        counted(partitions.len(), "partition")
    );
    if args.plan_flags.approve(output, &plan, Some(&question))? {
        let id = TopicId(Uuid::random(&mut fastrand::Rng::new()));
        let copied = source.copy(&backup, &target, (id, &name));
        if let Err(error) = copied {
            // No cluster knows the new id, so nothing else would remove the copies.
            let _ = target.sweep_topics(|it| it == id);
            return Err(error.into());
        }
        client.restore_topic(&new, &Restoration { id, heads })?;
    }
    let partitions = partitions.iter().map(|(index, start, end, bytes)| {
        json!({"partition": index, "start_offset": start, "end_offset": end, "size_bytes": bytes})
    });
    let json = json!({"name": name, "partitions": Vec::from_iter(partitions), "dry_run": args.plan_flags.dry_run});
    output.show(args.plan_flags.closing(&format!("Restored topic {name}.")), &json)
}
