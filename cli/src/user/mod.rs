//! `penstock user`: the SCRAM credentials that users authenticate with.

mod password;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use penstock_client::{Client, Credentials};
use penstock_core::access::Scram;
use serde_json::{Value, json};

use crate::confirmation::Confirmation;
use crate::output::{Output, commas, print_stderr, printable, table};
use crate::remote::RemoteCommand;

pub type Args = RemoteCommand<Command>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List users, with their mechanisms
    List,
    /// Create a user, or change its password
    Set(SetArgs),
    /// Delete users' credentials. Their ACLs and quotas stay
    Delete(DeleteArgs),
}

pub fn run(Args { command, remote, output }: Args) -> Result<()> {
    let client = &mut remote.connect()?;
    match command {
        Command::List => list(client, output),
        Command::Set(args) => set(args, client, output),
        Command::Delete(args) => delete(args, client, output),
    }
}

fn parse_mechanism(text: &str) -> Result<Scram, &'static str> {
    let found = Scram::ALL.into_iter().find(|scram| scram.name().eq_ignore_ascii_case(text));
    found.ok_or("it must be SCRAM-SHA-256 or SCRAM-SHA-512")
}

fn to_json(name: &str, credentials: &Credentials) -> Value {
    let each = credentials
        .iter()
        .map(|(scram, iterations)| json!({ "mechanism": scram.name(), "iterations": iterations }));
    json!({ "name": name, "credentials": Value::from_iter(each) })
}

fn list(client: &mut Client, output: Output) -> Result<()> {
    let users = client.users()?;
    let rows = users.iter().map(|(name, credentials)| {
        [name.clone(), commas(credentials.keys().map(|it| it.name())), commas(credentials.values())]
    });
    let each = users.iter().map(|(name, credentials)| to_json(name, credentials));
    output.show(
        &table(["USER", "MECHANISMS", "ITERATIONS"], rows),
        &json!({ "users": Value::from_iter(each) }),
    )
}

#[derive(clap::Args)]
pub struct SetArgs {
    name: String,
    /// Read the password from this file, and not from a prompt or standard input
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// SCRAM-SHA-256 or SCRAM-SHA-512 [default: both]
    #[arg(long, value_parser = parse_mechanism)]
    mechanism: Option<Scram>,
    /// How often the password is hashed, from 4096 to 16384
    #[arg(long, value_name = "N", default_value_t = *Scram::ITERATIONS.start())]
    #[arg(value_parser = crate::numbers::count::<u32>)]
    iterations: u32,
}

fn set(args: SetArgs, client: &mut Client, output: Output) -> Result<()> {
    let (name, shown, allowed) = (&args.name, printable(&args.name), Scram::ITERATIONS);
    let (min, max) = (allowed.start(), allowed.end());
    ensure!(allowed.contains(&args.iterations), "--iterations must be from {min} to {max}");
    ensure!(!name.starts_with("User:"), "give the name without User: in front");
    let old = client.users()?.remove(name).unwrap_or_default();
    let password = password::read(args.password_file.as_deref(), &shown)?;
    let chosen = Scram::ALL.into_iter().filter(|it| args.mechanism.is_none_or(|one| one == *it));
    let new = Credentials::from_iter(chosen.map(|scram| (scram, args.iterations)));
    client.set_password(name, &password, &new)?;
    for kept in old.keys().filter(|scram| !new.contains_key(scram)) {
        print_stderr(&format!("warning: {shown} keeps its earlier password for {}", kept.name()));
    }
    let mut json = to_json(name, &old.clone().into_iter().chain(new).collect());
    json["created"] = old.is_empty().into();
    let done = if old.is_empty() { "Created user" } else { "Changed the password of" };
    output.show(&format!("{done} {shown}."), &json)
}

#[derive(clap::Args)]
pub struct DeleteArgs {
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    /// Delete only the credential for SCRAM-SHA-256, or for SCRAM-SHA-512
    #[arg(long, value_parser = parse_mechanism)]
    mechanism: Option<Scram>,
    /// Skip users that do not exist
    #[arg(long)]
    if_exists: bool,
    #[command(flatten)]
    confirmation: Confirmation,
}

fn delete(args: DeleteArgs, client: &mut Client, output: Output) -> Result<()> {
    let noun = args.mechanism.map_or("user".into(), |it| format!("{} user", it.name()));
    let (users, mut to_delete) = (client.users()?, BTreeMap::new());
    for name in &args.names {
        let held = users.get(name).into_iter().flat_map(|credentials| credentials.keys().copied());
        let held: Vec<_> = held.filter(|it| args.mechanism.is_none_or(|one| one == *it)).collect();
        ensure!(args.if_exists || !held.is_empty(), "{noun} {name} does not exist");
        to_delete.extend((!held.is_empty()).then_some((name.as_str(), held)));
    }
    let names: Vec<_> = to_delete.keys().copied().collect();
    if !names.is_empty() {
        args.confirmation.ask(&format!("Delete {noun} {}?", names.join(", ")))?;
    }
    output.delete_each(&noun, &names, |name| Ok(client.delete_credentials(name, &to_delete[name])?))
}
