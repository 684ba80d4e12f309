//! `penstock quota set`.

use anyhow::{Result, ensure};
use penstock_client::units::parse_byte_rate;
use penstock_client::{Client, Limits};
use penstock_core::access::{EntityType, QuotaType};

use super::entity::EntityFlags;
use crate::numbers::count_in;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: EntityFlags,
    /// Bytes produced a second, as 10MiB or 10MiB/s
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    produce: Option<u64>,
    /// Bytes fetched a second
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    fetch: Option<u64>,
    /// New connections a second, for an address
    #[arg(long, value_name = "N", value_parser = count_in(1..=i32::MAX as u64))]
    connections: Option<u64>,
}

fn parse_rate(text: &str) -> Result<u64> {
    let bytes = parse_byte_rate(text)?;
    ensure!(bytes > 0, "it must be above zero; `quota remove` lifts a limit");
    Ok(bytes)
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let entity = args.flags.entity()?;
    let given = QuotaType::ALL.into_iter().zip([args.produce, args.fetch, args.connections]);
    let changes: Vec<_> = given.filter(|(_, limit)| limit.is_some()).collect();
    ensure!(!changes.is_empty(), "give --produce, --fetch or --connections");
    let is_address = entity.0.contains_key(&EntityType::Address);
    ensure!(
        changes.iter().all(|(rate, _)| (*rate == QuotaType::Connections) == is_address),
        "--connections is for an address, and --produce and --fetch are for users and client ids"
    );
    client.alter_quota(&entity, &changes)?;
    let set = Limits::from_iter(changes.into_iter().filter_map(|(rate, it)| Some((rate, it?))));
    let text = format!("Limited {entity} on each broker: {}.", super::in_words(&set));
    output.show(&text, &super::to_json(&entity, &set))
}
