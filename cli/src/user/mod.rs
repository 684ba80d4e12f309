//! `penstock user`: the SCRAM credentials that users authenticate with.

mod delete;
mod list;
mod password;
mod set;

use anyhow::Result;
use penstock_client::Credentials;
use penstock_core::access::Scram;
use serde_json::{Value, json};

use crate::remote::RemoteCommand;

pub type Args = RemoteCommand<Command>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List users, with their mechanisms
    List,
    /// Create a user, or change its password
    Set(set::Args),
    /// Delete users' credentials. Their ACLs and quotas stay
    Delete(delete::Args),
}

pub fn run(Args { command, remote, output }: Args) -> Result<()> {
    let client = &mut remote.connect()?;
    match command {
        Command::List => list::run(client, output),
        Command::Set(args) => set::run(args, client, output),
        Command::Delete(args) => delete::run(args, client, output),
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
