//! The flags of every command that talks to a cluster.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use penstock_admin::units::parse_duration;
use penstock_admin::{Client, parse_address};
use penstock_core::settings::Endpoint;

#[derive(clap::Args)]
pub struct Remote {
    /// Any brokers of the cluster, separated by commas
    #[arg(short, long, global = true, display_order = 100, value_name = "HOST:PORT")]
    #[arg(env = "PENSTOCK_BOOTSTRAP_SERVER", default_value = "localhost:9092")]
    #[arg(value_delimiter = ',', value_parser = parse_address)]
    bootstrap_server: Vec<Endpoint>,
    /// How long to keep trying each request
    #[arg(long, global = true, display_order = 101, value_name = "TIME")]
    #[arg(default_value = "30s", value_parser = parse_timeout)]
    timeout: Duration,
}

fn parse_timeout(text: &str) -> Result<Duration> {
    let timeout = parse_duration(text)?;
    ensure!(timeout >= Duration::from_millis(100), "it must be 100ms or more");
    Ok(timeout)
}

impl Remote {
    pub fn connect(&self) -> Result<Client> {
        Client::connect(&self.bootstrap_server, self.timeout)
            .context("cannot reach a broker (-b names one)")
    }
}
