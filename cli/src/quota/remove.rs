//! `penstock quota remove`.

use anyhow::{Result, ensure};
use penstock_client::Client;

use super::entity::EntityFlags;
use crate::confirmation::Confirmation;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: EntityFlags,
    /// Only the produce quota
    #[arg(long)]
    produce: bool,
    /// Only the fetch quota
    #[arg(long)]
    fetch: bool,
    /// Only the connection rate quota
    #[arg(long)]
    connections: bool,
    /// Succeed even if there is no such quota
    #[arg(long)]
    if_exists: bool,
    #[command(flatten)]
    confirmation: Confirmation,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let (entity, chosen) = (args.flags.entity()?, [args.produce, args.fetch, args.connections]);
    let mut limits = client.quotas()?.remove(&entity).unwrap_or_default();
    limits.retain(|rate, _| chosen[*rate as usize] || !chosen.contains(&true));
    let json = super::to_json(&entity, &limits);
    if limits.is_empty() {
        ensure!(args.if_exists, "{entity} has no such quota");
        return output.show("Removed no quota.", &json);
    }
    let what = format!("the quota of {entity} ({})", super::in_words(&limits));
    args.confirmation.ask(&format!("Remove {what}?"))?;
    client.alter_quota(&entity, &Vec::from_iter(limits.keys().map(|rate| (*rate, None))))?;
    output.show(&format!("Removed {what}."), &json)
}
