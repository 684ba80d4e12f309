//! `penstock cluster`: the brokers' health, and moving replicas between them.

mod status;

use anyhow::Result;
use clap::value_parser;
use penstock_admin::Client;
use penstock_admin::plan::Goal;
use penstock_core::NodeId;

use crate::consent::Review;
use crate::moves::{carry_out, plan_json, plan_text};
use crate::output::{Output, commas};
use crate::remote::Family;

pub type Args = Family<Command>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the brokers, and the partitions that are under-replicated, offline or moving
    Status(status::Args),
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
}

pub fn run(Args { command, remote, output }: Args) -> Result<()> {
    let client = &mut remote.connect()?;
    match command {
        Command::Status(args) => status::run(args, client, output),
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
