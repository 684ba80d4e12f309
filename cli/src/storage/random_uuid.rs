//! `penstock storage random-uuid`: prints a new cluster id.

use std::io::Write;

use penstock_core::Uuid;

pub fn run() -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", Uuid::random(&mut crate::system_rng()))?)
}
