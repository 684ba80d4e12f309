//! `penstock quota`: quotas for users, client ids and IP addresses.

mod entity;

use anyhow::{Result, ensure};
use penstock_client::units::{parse_byte_rate, show_size};
use penstock_client::{Client, Limits};
use penstock_core::access::{Entity, EntityType, QuotaType};
use serde_json::{Value, json};

use crate::confirmation::Confirmation;
use crate::numbers::count_in;
use crate::output::{Output, or_dash, table};
use crate::remote::RemoteCommand;
use entity::EntityFlags;

pub type Args = RemoteCommand<Command>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List all quotas, or those that name a user, client id or IP address
    List(EntityFlags),
    /// Set quotas, which each broker enforces separately
    Set(SetArgs),
    /// Remove some of an entity's quotas, or all of them
    Remove(RemoveArgs),
}

pub fn run(Args { command, remote, output }: Args) -> Result<()> {
    let client = &mut remote.connect()?;
    match command {
        Command::List(flags) => list(&flags, client, output),
        Command::Set(args) => set(args, client, output),
        Command::Remove(args) => remove(args, client, output),
    }
}

fn show_limit(rate: QuotaType, limit: u64) -> String {
    match rate {
        QuotaType::ProducedBytes | QuotaType::FetchedBytes => format!("{}/s", show_size(limit)),
        QuotaType::Connections | QuotaType::Mutations => format!("{}/s", rate.value(limit)),
        QuotaType::RequestTime => format!("{}%", rate.value(limit)),
    }
}

/// Describes quotas, as in "produce 1.0 MiB/s, fetch 2.0 MiB/s".
fn in_words(limits: &Limits) -> String {
    let words = limits.iter().map(|(&rate, &limit)| {
        let name = ["produce", "fetch", "connections", "request time", "mutations"][rate as usize];
        format!("{name} {}", show_limit(rate, limit))
    });
    words.collect::<Vec<_>>().join(", ")
}

/// An entity's quotas as JSON. A default entity has the name `null`.
fn to_json(entity: &Entity, limits: &Limits) -> Value {
    let key = |party: &EntityType| party.name().replace('-', "_");
    let value = |rate: QuotaType| limits.get(&rate).map(|limit| rate.value(*limit));
    json!({
        "entity": Value::from_iter(entity.0.iter().map(|(party, name)| (key(party), name.clone()))),
        "produce_bytes_per_second": limits.get(&QuotaType::ProducedBytes),
        "fetch_bytes_per_second": limits.get(&QuotaType::FetchedBytes),
        "connections_per_second": limits.get(&QuotaType::Connections),
        "request_percentage": value(QuotaType::RequestTime),
        "mutations_per_second": value(QuotaType::Mutations),
    })
}

fn list(flags: &EntityFlags, client: &mut Client, output: Output) -> Result<()> {
    let (mut quotas, wanted) = (client.quotas()?, flags.filter());
    quotas.retain(|it, _| wanted.0.iter().all(|(party, name)| it.0.get(party) == Some(name)));
    let rows = quotas.iter().map(|(entity, limits)| {
        let name =
            |party| or_dash(entity.0.get(&party).map(|it| it.as_deref().unwrap_or("(default)")));
        let limit = |rate| or_dash(limits.get(&rate).map(|limit| show_limit(rate, *limit)));
        let ([user, id, ip], [produce, fetch, connections, time, mutations]) =
            (EntityType::ALL.map(name), QuotaType::ALL.map(limit));
        [user, id, ip, produce, fetch, connections, time, mutations]
    });
    let each = quotas.iter().map(|(entity, limits)| to_json(entity, limits));
    output.show(
        &table(
            [
                "USER",
                "CLIENT-ID",
                "IP",
                ">PRODUCE",
                ">FETCH",
                ">CONNECTIONS",
                ">REQUEST-TIME",
                ">MUTATIONS",
            ],
            rows,
        ),
        &json!({ "quotas": Value::from_iter(each) }),
    )
}

#[derive(clap::Args)]
pub struct SetArgs {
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
    /// Percent of one shard's time that requests may take, as 50 or 200%
    #[arg(long, value_name = "PERCENT", value_parser = |text: &str| above_zero(text.trim_end_matches('%')))]
    request_time: Option<f64>,
    /// Partitions created or deleted a second
    #[arg(long, value_name = "N", value_parser = |text: &str| above_zero(text.trim_end_matches("/s")))]
    mutations: Option<f64>,
}

fn above_zero(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok().filter(|it: &f64| it.is_finite() && *it > 0.0);
    number.ok_or("it must be a number above zero; `quota remove` lifts a limit")
}

fn parse_rate(text: &str) -> Result<u64> {
    let bytes = parse_byte_rate(text)?;
    ensure!(bytes > 0, "it must be above zero; `quota remove` lifts a limit");
    Ok(bytes)
}

fn set(args: SetArgs, client: &mut Client, output: Output) -> Result<()> {
    let entity = args.flags.entity()?;
    let time = args.request_time.map(|it| QuotaType::RequestTime.stored(it));
    let mutations = args.mutations.map(|it| QuotaType::Mutations.stored(it));
    let given = QuotaType::ALL.into_iter().zip([
        args.produce,
        args.fetch,
        args.connections,
        time,
        mutations,
    ]);
    let changes: Vec<_> = given.filter(|(_, limit)| limit.is_some()).collect();
    ensure!(
        !changes.is_empty(),
        "give --produce, --fetch, --request-time, --mutations or --connections"
    );
    let is_address = entity.0.contains_key(&EntityType::Address);
    ensure!(
        changes.iter().all(|(rate, _)| (*rate == QuotaType::Connections) == is_address),
        "--connections is for an address, and the other quotas are for users and client ids"
    );
    client.alter_quota(&entity, &changes)?;
    let set = Limits::from_iter(changes.into_iter().filter_map(|(rate, it)| Some((rate, it?))));
    let text = format!("Limited {entity} on each broker: {}.", in_words(&set));
    output.show(&text, &to_json(&entity, &set))
}

#[derive(clap::Args)]
pub struct RemoveArgs {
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
    /// Only the request time quota
    #[arg(long)]
    request_time: bool,
    /// Only the mutation quota
    #[arg(long)]
    mutations: bool,
    /// Succeed even if there is no such quota
    #[arg(long)]
    if_exists: bool,
    #[command(flatten)]
    confirmation: Confirmation,
}

fn remove(args: RemoveArgs, client: &mut Client, output: Output) -> Result<()> {
    let (entity, chosen) = (
        args.flags.entity()?,
        [args.produce, args.fetch, args.connections, args.request_time, args.mutations],
    );
    let mut limits = client.quotas()?.remove(&entity).unwrap_or_default();
    limits.retain(|rate, _| chosen[*rate as usize] || !chosen.contains(&true));
    let json = to_json(&entity, &limits);
    if limits.is_empty() {
        ensure!(args.if_exists, "{entity} has no such quota");
        return output.show("Removed no quota.", &json);
    }
    let what = format!("the quota of {entity} ({})", in_words(&limits));
    args.confirmation.ask(&format!("Remove {what}?"))?;
    client.alter_quota(&entity, &Vec::from_iter(limits.keys().map(|rate| (*rate, None))))?;
    output.show(&format!("Removed {what}."), &json)
}
