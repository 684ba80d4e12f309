//! `penstock user set`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use penstock_client::{Client, Credentials};
use penstock_core::access::Scram;

use crate::output::{Output, print_stderr, printable};

#[derive(clap::Args)]
pub struct Args {
    name: String,
    /// Read the password from this file, and not from a prompt or standard input
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// SCRAM-SHA-256 or SCRAM-SHA-512 [default: both]
    #[arg(long, value_parser = super::parse_mechanism)]
    mechanism: Option<Scram>,
    /// How often the password is hashed, from 4096 to 16384
    #[arg(long, value_name = "N", default_value_t = *Scram::ITERATIONS.start())]
    #[arg(value_parser = crate::numbers::count::<u32>)]
    iterations: u32,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let (name, shown, allowed) = (&args.name, printable(&args.name), Scram::ITERATIONS);
    ensure!(
        allowed.contains(&args.iterations),
        "--iterations must be from {} to {}",
        allowed.start(),
        allowed.end()
    );
    ensure!(!name.starts_with("User:"), "give the name without User: in front");
    let old = client.users()?.remove(name).unwrap_or_default();
    let password = super::password::read(args.password_file.as_deref(), &shown)?;
    let chosen = Scram::ALL.into_iter().filter(|it| args.mechanism.is_none_or(|one| one == *it));
    let new = Credentials::from_iter(chosen.map(|scram| (scram, args.iterations)));
    client.set_password(name, &password, &new)?;
    for kept in old.keys().filter(|scram| !new.contains_key(scram)) {
        print_stderr(&format!("warning: {shown} keeps its earlier password for {}", kept.name()));
    }
    let mut json = super::to_json(name, &old.clone().into_iter().chain(new).collect());
    json["created"] = old.is_empty().into();
    let done = if old.is_empty() { "Created user" } else { "Changed the password of" };
    output.show(&format!("{done} {shown}."), &json)
}
