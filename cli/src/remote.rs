//! The flags of every command that talks to a cluster.

use std::time::Duration;

use anyhow::Result;
use penstock_client::units::parse_duration;
use penstock_client::{Client, Error, parse_address};
use penstock_core::Endpoint;

use crate::command_config::CommandConfig;
use crate::output::Output;

/// Subcommands that share their flags, which may come before or after the subcommand's name.
#[derive(clap::Args)]
pub struct RemoteCommand<C: clap::Subcommand> {
    #[command(subcommand)]
    pub command: C,
    #[command(flatten)]
    pub remote: Remote,
    #[command(flatten)]
    pub output: Output,
}

#[derive(clap::Args)]
pub struct Remote {
    /// Any brokers of the cluster, separated by commas
    #[arg(short, long, global = true, display_order = 100, value_name = "HOST:PORT")]
    #[arg(env = "PENSTOCK_BOOTSTRAP_SERVER", default_value = "localhost:9092")]
    #[arg(value_delimiter = ',', value_parser = parse_address)]
    bootstrap_server: Vec<Endpoint>,
    #[command(flatten)]
    command_config: CommandConfig,
    /// How long to keep trying each request
    #[arg(long, global = true, display_order = 101, value_name = "TIME")]
    #[arg(default_value = "30s", value_parser = parse_duration)]
    pub timeout: Duration,
}

impl Remote {
    pub fn schema_registry(&self) -> Result<Option<String>> {
        self.command_config.schema_registry()
    }

    pub fn connect(&self) -> Result<Client> {
        let dialer = self.command_config.dialer()?;
        Client::connect_with(&self.bootstrap_server, dialer, self.timeout).map_err(|error| {
            match error {
                Error::Denied { .. } => error.into(),
                _ => anyhow::Error::new(error).context("cannot reach a broker (-b names one)"),
            }
        })
    }
}
