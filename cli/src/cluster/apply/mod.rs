//! `penstock cluster apply`. The whole plan is made and validated before its first change.

mod access;
mod configs;
mod offsets;
mod plan;
mod topics;

use std::path::PathBuf;

use anyhow::{Context, Result};
use penstock_client::units::counted;
use penstock_client::{Client, Resource};
use serde_json::json;

use super::file;
use crate::confirmation::PlanFlags;
use crate::output::Output;
use plan::{Action, Plan};

#[derive(clap::Args)]
pub struct Args {
    /// A file from `cluster export`
    file: PathBuf,
    /// Delete what the file's sections lack: topics with their records, settings, users, ACLs and
    /// quotas, and with --offsets groups
    #[arg(long)]
    prune: bool,
    /// Commit the file's offsets too. A group whose offsets differ must have no members
    #[arg(long)]
    offsets: bool,
    #[command(flatten)]
    plan_flags: PlanFlags,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let plan = make_plan(&args, client)
        .with_context(|| format!("nothing changed: {}", args.file.display()))?;
    let json = json!({
        "dry_run": args.plan_flags.dry_run,
        "changes": plan.changes,
        "kept": plan.kept,
        "warnings": plan.warnings,
    });
    if plan.changes.is_empty() {
        return output.show(format!("{}\nNothing to change.", plan.text()).trim_start(), &json);
    }
    let count = counted(plan.changes.len(), "change");
    let question = match plan.changes.iter().filter(|it| it.action == Action::Delete).count() {
        0 => format!("Make {count}?"),
        deletions => format!("Make {count}, with {}?", counted(deletions, "deletion")),
    };
    if args.plan_flags.approve(output, &plan.text(), Some(&question))? {
        plan.carry_out(client)?;
    }
    output.show(args.plan_flags.closing(&format!("Made {count}.")), &json)
}

fn make_plan(args: &Args, client: &mut Client) -> Result<Plan> {
    let (file, mut plan) = (file::read(&args.file)?, Plan::new(args.prune));
    let cluster = client.metadata_after_reassignments()?;
    if let Some(wanted) = &file.configs {
        configs::plan_cluster(wanted, client, &mut plan)?;
    }
    if let Some(wanted) = &file.brokers {
        configs::plan_brokers(wanted, &cluster, client, &mut plan)?;
    }
    if let Some(wanted) = &file.topics {
        topics::plan(wanted, &cluster, client, &mut plan)?;
    }
    if let Some(wanted) = &file.users {
        access::plan_users(wanted, client, &mut plan)?;
    }
    if let Some(wanted) = &file.acls {
        access::plan_acls(wanted, client, &mut plan)?;
    }
    if let Some(wanted) = &file.quotas {
        access::plan_quotas(wanted, client, &mut plan)?;
    }
    if let Some(wanted) = &file.client_metrics {
        configs::plan_named(|name| Resource::ClientMetrics(name), wanted, client, &mut plan)?;
    }
    if let Some(wanted) = &file.group_configs {
        configs::plan_named(|id| Resource::Group(id), wanted, client, &mut plan)?;
    }
    match &file.groups {
        Some(wanted) if args.offsets => {
            let counts = topics::partition_counts(file.topics.as_ref(), &cluster, args.prune);
            offsets::plan(wanted, &counts, &cluster, client, &mut plan)?;
        }
        Some(wanted) if !wanted.is_empty() => {
            plan.warnings.push("The groups' offsets are ignored without --offsets.".into());
        }
        _ => {}
    }
    Ok(plan)
}
