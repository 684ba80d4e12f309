//! `penstock topic alter`: settings first, then replicas, then new partitions, which thereby get
//! the new number of replicas.

use anyhow::{Result, bail, ensure};
use clap::{ArgGroup, value_parser};
use penstock_admin::plan::Goal;
use penstock_admin::{Client, Plan, Resource};
use serde_json::{Value, json};

use super::describe::setting_text;
use crate::consent::Review;
use crate::moves::{carry_out, plan_json, plan_text};
use crate::output::Output;

#[derive(clap::Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct Args {
    name: String,
    /// Add partitions until there are this many. Keys will map to other partitions than before
    #[arg(short, long, group = "change", value_name = "N")]
    #[arg(value_parser = value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// Add or remove replicas until each partition has this many
    #[arg(short, long, group = "change", alias = "replication-factor", value_name = "N")]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    replicas: Option<u16>,
    /// A setting, such as retention.ms=7d or retention.bytes=1GiB. May be repeated
    #[arg(short, long, group = "change", value_name = "KEY=VALUE", value_parser = super::parse_setting)]
    config: Vec<(String, String)>,
    /// Return a setting to the broker's default. May be repeated
    #[arg(long, group = "change", value_name = "KEY")]
    delete_config: Vec<String>,
    #[command(flatten)]
    review: Review,
}

/// The plan in words, and what in it would destroy data.
#[derive(Default)]
struct Preview {
    lines: Vec<String>,
    risks: Vec<String>,
}

impl Preview {
    fn settings(
        &mut self,
        client: &mut Client,
        name: &str,
        changes: &[(String, Option<String>)],
    ) -> Result<()> {
        let current = client.configs(Resource::Topic(name))?;
        client.check_configs(Resource::Topic(name), changes)?;
        for (key, value) in changes {
            let old = current.iter().find(|config| config.name == *key);
            if old.is_none() && value.is_none() {
                bail!("topic {name} has no setting {key}");
            }
            if old.is_some_and(|old| old.may_delete_records(value.as_deref())) {
                self.risks.push(format!("Changing {key} may delete records."));
            }
            let shown =
                |value: Option<&str>| value.map_or("default".into(), |v| setting_text(key, v));
            let old = shown(old.and_then(|old| old.value.as_deref()));
            self.lines.push(format!("{key}: {old} -> {}", shown(value.as_deref())));
        }
        Ok(())
    }

    fn moves(&mut self, plan: &Plan, is_whole: bool) {
        if plan.moves.iter().any(|one| one.to.len() < one.from.len()) {
            self.risks.push("Replicas will be deleted.".into());
        }
        self.lines.extend((!plan.is_empty()).then(|| plan_text(plan, is_whole)));
    }
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let Args { name, partitions, replicas, config, delete_config, review } = args;
    let topic = client.topic(&name)?;
    let had = topic.partitions.len() as i32;
    let count = partitions.unwrap_or(had);
    ensure!(count >= had, "topic {name} has {had} partitions, and partitions cannot be removed");
    let changes = config.into_iter().map(|(key, value)| (key, Some(value)));
    let changes: Vec<_> = changes.chain(delete_config.into_iter().map(|key| (key, None))).collect();
    let plan = replicas.map(|count| client.plan(Goal::Replicas(&name, count.into())));
    let plan = plan.transpose()?.unwrap_or_default();

    let mut preview = Preview::default();
    if !changes.is_empty() {
        preview.settings(client, &name, &changes)?;
    }
    preview.lines.extend((count > had).then(|| format!("partitions: {had} -> {count}")));
    preview.moves(&plan, review.dry_run);
    let Preview { lines, risks } = preview;
    let question = (!risks.is_empty()).then(|| format!("{} Alter topic {name}?", risks.join(" ")));
    if review.approve(output, &lines.join("\n"), question.as_deref())? {
        if !changes.is_empty() {
            client.alter_configs(Resource::Topic(&name), &changes)?;
        }
        if !plan.is_empty() {
            carry_out(client, &plan)?;
        }
        if count > had {
            client.grow_topic(&name, count)?;
        }
    }

    let mut json = plan_json(&plan, review.dry_run);
    json["name"] = json!(name);
    json["partition_count"] = json!(count);
    json["replication_factor"] = json!(replicas.map_or(topic.replication_factor(), usize::from));
    json["configs"] = Value::from_iter(changes);
    let done = format!("Altered topic {name}.");
    output.show(if lines.is_empty() { "Nothing to change." } else { review.closing(&done) }, &json)
}
