//! `penstock quota`: quotas for users, client ids and IP addresses.

mod entity;
mod list;
mod remove;
mod set;

use anyhow::Result;
use penstock_client::Limits;
use penstock_client::units::show_size;
use penstock_core::access::{Entity, EntityType, QuotaType};
use serde_json::{Value, json};

use crate::remote::RemoteCommand;

pub type Args = RemoteCommand<Command>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List all quotas, or those that name a user, client id or IP address
    List(entity::EntityFlags),
    /// Set quotas, which each broker enforces separately
    Set(set::Args),
    /// Remove some of an entity's quotas, or all of them
    Remove(remove::Args),
}

pub fn run(Args { command, remote, output }: Args) -> Result<()> {
    let client = &mut remote.connect()?;
    match command {
        Command::List(flags) => list::run(&flags, client, output),
        Command::Set(args) => set::run(args, client, output),
        Command::Remove(args) => remove::run(args, client, output),
    }
}

fn show_limit(rate: QuotaType, limit: u64) -> String {
    if rate == QuotaType::Connections {
        format!("{limit}/s")
    } else {
        format!("{}/s", show_size(limit))
    }
}

/// Describes quotas, as in "produce 1.0 MiB/s, fetch 2.0 MiB/s".
fn in_words(limits: &Limits) -> String {
    let words = limits.iter().map(|(&rate, &limit)| {
        format!(
            "{} {}",
            ["produce", "fetch", "connections"][rate as usize],
            show_limit(rate, limit)
        )
    });
    words.collect::<Vec<_>>().join(", ")
}

/// An entity's quotas as JSON. A default entity has the name `null`.
fn to_json(entity: &Entity, limits: &Limits) -> Value {
    let key = |party: &EntityType| party.name().replace('-', "_");
    json!({
        "entity": Value::from_iter(entity.0.iter().map(|(party, name)| (key(party), name.clone()))),
        "produce_bytes_per_second": limits.get(&QuotaType::ProducedBytes),
        "fetch_bytes_per_second": limits.get(&QuotaType::FetchedBytes),
        "connections_per_second": limits.get(&QuotaType::Connections),
    })
}
