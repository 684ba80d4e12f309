//! `penstock cluster`: the brokers' health, configuration and feature level, and partition
//! reassignment.

mod alter;
mod apply;
mod cordon;
mod export;
mod features;
mod file;
mod moves;
mod settings;
mod status;
mod unregister;
mod voter;

use anyhow::{Result, ensure};
use penstock_client::Client;
use penstock_core::NodeId;

use crate::confirmation::PlanFlags;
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
    /// Reassign partitions to spread replicas, bytes and traffic evenly, as after adding a broker
    Rebalance(moves::RebalanceArgs),
    /// Cordon brokers and reassign their replicas, so that they can be decommissioned
    Drain(moves::DrainArgs),
    /// Take the leaderships off a broker, and keep new replicas away from it
    Cordon(cordon::Args),
    /// Let a cordoned broker lead and take new replicas again
    Uncordon(cordon::Args),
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
        Command::Rebalance(args) => moves::rebalance(args, client, output),
        Command::Drain(args) => moves::drain(args, client, output),
        Command::Cordon(args) => cordon::run(args, true, client, output),
        Command::Uncordon(args) => cordon::run(args, false, client, output),
    }
}

/// Checks that a broker is live, since only the broker itself can describe its settings.
fn live_broker(client: &mut Client, id: i32) -> Result<NodeId> {
    let is_live = client.metadata(Some(&[]))?.is_live(NodeId(id));
    ensure!(is_live, "the cluster has no live broker {id}");
    Ok(NodeId(id))
}
