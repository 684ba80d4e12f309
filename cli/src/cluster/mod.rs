//! `penstock cluster`: the brokers' health, configuration and feature level, and partition
//! reassignment.

mod alter;
mod apply;
mod export;
mod features;
mod file;
mod settings;
mod status;
mod unregister;
mod voter;

use anyhow::{Result, ensure};
use clap::value_parser;
use penstock_client::Client;
use penstock_client::plan::Goal;
use penstock_core::NodeId;

use crate::confirmation::PlanFlags;
use crate::output::{Output, commas};
use crate::reassignments::{execute, plan_json, plan_text};
use crate::remote::RemoteCommand;

pub type Args = RemoteCommand<Command>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the voters, the brokers, and the partitions that are under-replicated, offline or being
    /// reassigned
    Status {
        /// Exit with status 1 unless the cluster is healthy
        #[arg(long)]
        check: bool,
    },
    /// Show the brokers' settings
    Settings(settings::Args),
    /// Change the dynamic configuration of every broker or of one
    Alter(alter::Args),
    /// Print the topics, dynamic configuration, ACLs, quotas and groups' offsets as YAML
    Export(export::Args),
    /// Show how the cluster differs from an exported file, ask, and change the cluster to match
    Apply(apply::Args),
    /// Reassign partitions to spread replicas and leaders evenly, as after adding a broker
    Rebalance(PlanFlags),
    /// Reassign every replica away from brokers, so that they can be decommissioned
    Drain {
        /// The ids of the brokers
        #[arg(required = true, value_name = "BROKER", value_parser = value_parser!(i32).range(0..))]
        brokers: Vec<i32>,
        #[command(flatten)]
        plan_flags: PlanFlags,
    },
    /// Remove the registration of a decommissioned broker
    Unregister(unregister::Args),
    /// Show the feature level, and the highest level that each node supports
    Features,
    /// Raise the feature level, once every node runs the new release
    Upgrade(PlanFlags),
    /// Add or remove a voter of the controller quorum
    #[command(subcommand)]
    Voter(voter::Command),
}

pub fn run(Args { command, remote, output }: Args) -> Result<()> {
    let client = &mut remote.connect()?;
    match command {
        Command::Status { check } => status::run(check, client, output),
        Command::Settings(args) => settings::run(args, client, output),
        Command::Alter(args) => alter::run(args, client, output),
        Command::Export(args) => export::run(args, client, output),
        Command::Apply(args) => apply::run(args, client, output),
        Command::Unregister(args) => unregister::run(args, client, output),
        Command::Voter(command) => voter::run(command, client, output),
        Command::Features => features::show(client, output),
        Command::Upgrade(plan_flags) => features::upgrade(&plan_flags, client, output),
        Command::Rebalance(plan_flags) => {
            reassign(Goal::Rebalance, "The cluster is balanced.", &plan_flags, client, output)
        }
        Command::Drain { brokers, plan_flags } => {
            let done = match &brokers[..] {
                [broker] => format!("Broker {broker} holds no replicas."),
                _ => format!("Brokers {} hold no replicas.", commas(&brokers)),
            };
            let brokers: Vec<_> = brokers.into_iter().map(NodeId).collect();
            reassign(Goal::Drain(&brokers), &done, &plan_flags, client, output)
        }
    }
}

/// Checks that a broker is live, since only the broker itself can describe its settings.
fn live_broker(client: &mut Client, id: i32) -> Result<NodeId> {
    let is_live = client.metadata(Some(&[]))?.is_live(NodeId(id));
    ensure!(is_live, "the cluster has no live broker {id}");
    Ok(NodeId(id))
}

fn reassign(
    goal: Goal,
    done: &str,
    plan_flags: &PlanFlags,
    client: &mut Client,
    output: Output,
) -> Result<()> {
    let plan = client.plan(goal)?;
    let json = plan_json(&plan, plan_flags.dry_run);
    if plan.is_empty() {
        return output.show(done, &json);
    }
    let text = plan_text(&plan, plan_flags.dry_run);
    if plan_flags.approve(output, &text, Some("Carry out this plan?"))? {
        execute(client, &plan)?;
        if let Goal::Drain(brokers) = goal {
            client.require_empty(brokers)?;
        }
    }
    output.show(plan_flags.closing(done), &json)
}
