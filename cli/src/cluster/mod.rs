//! `penstock cluster`: the brokers' health, settings and feature level, and moving replicas between them.

mod alter;
mod features;
mod settings;
mod status;
mod unregister;

use anyhow::{Result, ensure};
use clap::value_parser;
use penstock_client::Client;
use penstock_client::plan::Goal;
use penstock_core::NodeId;

use crate::consent::Review;
use crate::moves::{carry_out, plan_json, plan_text};
use crate::output::{Output, commas};
use crate::remote::Family;

pub type Args = Family<Command>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the voters, the brokers, and the partitions that are under-replicated, offline or moving
    Status(status::Args),
    /// Show the brokers' settings
    Settings(settings::Args),
    /// Change live settings, of every broker or of one
    Alter(alter::Args),
    /// Spread replicas and leaders evenly, as after adding a broker
    Rebalance(Review),
    /// Move every replica off brokers, so that they can be removed
    Drain {
        /// Their ids
        #[arg(required = true, value_name = "BROKER", value_parser = value_parser!(i32).range(0..))]
        brokers: Vec<i32>,
        #[command(flatten)]
        review: Review,
    },
    /// Forget a broker that has stopped for good
    Unregister(unregister::Args),
    /// Show the feature level, and the highest that each node reads
    Features,
    /// Raise the feature level, once every node runs the new release
    Upgrade(Review),
}

pub fn run(Args { command, remote, output }: Args) -> Result<()> {
    let client = &mut remote.connect()?;
    match command {
        Command::Status(args) => status::run(args, client, output),
        Command::Settings(args) => settings::run(args, client, output),
        Command::Alter(args) => alter::run(args, client, output),
        Command::Unregister(args) => unregister::run(args, client, output),
        Command::Features => features::show(client, output),
        Command::Upgrade(review) => features::upgrade(&review, client, output),
        Command::Rebalance(review) => {
            pursue(Goal::Rebalance, "The cluster is balanced.", &review, client, output)
        }
        Command::Drain { brokers, review } => {
            let done = match &brokers[..] {
                [broker] => format!("Broker {broker} holds no replicas."),
                _ => format!("Brokers {} hold no replicas.", commas(&brokers)),
            };
            let brokers: Vec<_> = brokers.into_iter().map(NodeId).collect();
            pursue(Goal::Drain(&brokers), &done, &review, client, output)
        }
    }
}

/// A broker alone answers for its own settings.
fn live_broker(client: &mut Client, id: i32) -> Result<NodeId> {
    let is_live = client.metadata(Some(&[]))?.is_live(NodeId(id));
    ensure!(is_live, "the cluster has no live broker {id}");
    Ok(NodeId(id))
}

fn pursue(
    goal: Goal,
    done: &str,
    review: &Review,
    client: &mut Client,
    output: Output,
) -> Result<()> {
    let plan = client.plan(goal)?;
    let json = plan_json(&plan, review.dry_run);
    if plan.is_empty() {
        return output.show(done, &json);
    }
    if review.approve(output, &plan_text(&plan, review.dry_run), Some("Carry out this plan?"))? {
        carry_out(client, &plan)?;
        if let Goal::Drain(brokers) = goal {
            client.require_empty(brokers)?;
        }
    }
    output.show(review.closing(done), &json)
}
