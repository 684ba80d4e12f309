//! `penstock cluster voter`: adds and removes the controller quorum's voters.

use anyhow::Result;
use clap::value_parser;
use penstock_client::Client;
use penstock_core::{Endpoint, NodeId};
use serde_json::json;

use crate::output::{Output, commas};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Give a vote to a controller that is running and has joined the cluster
    Add {
        /// The controller's node.id
        #[arg(value_parser = value_parser!(i32).range(0..))]
        id: i32,
        /// Where the other nodes reach its controller listener
        #[arg(long, value_name = "HOST:PORT", value_parser = address)]
        address: Endpoint,
    },
    /// Take the vote of a controller, running or not
    Remove {
        /// The controller's node.id
        #[arg(value_parser = value_parser!(i32).range(0..))]
        id: i32,
    },
}

fn address(text: &str) -> Result<Endpoint, &'static str> {
    let bare = text.trim().rsplit("://").next().unwrap_or_default();
    let address = Endpoint::parse(bare).filter(|it| !it.is_wildcard() && it.port != 0);
    address.ok_or("it must be HOST:PORT, with a host that other nodes can connect to")
}

pub fn run(command: Command, client: &mut Client, output: Output) -> Result<()> {
    let (id, done) = match command {
        Command::Add { id, address } => {
            client.add_voter(NodeId(id), &address)?;
            (id, "Added")
        }
        Command::Remove { id } => {
            client.remove_voter(NodeId(id))?;
            (id, "Removed")
        }
    };
    let voters = client.voter_ids()?;
    let margin = match voters.len().saturating_sub(1) / 2 {
        0 => "none may fail".into(),
        spare => format!("{spare} may fail"),
    };
    let text = format!("{done} voter {id}. The voters are {}, of which {margin}.", commas(&voters));
    output.show(&text, &json!({ done.to_lowercase(): id, "voters": voters }))
}
