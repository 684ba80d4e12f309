//! `penstock link`: copies another cluster's topics at the same offsets.

mod promote;
mod setup;
mod status;
mod verify;

use anyhow::Result;
use penstock_client::Client;
use penstock_client::units::counted;
use penstock_core::link_messages::LinkAction;
use serde_json::json;

use crate::confirmation::Confirmation;
use crate::output::Output;
use crate::remote::RemoteCommand;

pub type Args = RemoteCommand<Command>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start to copy topics and groups' offsets from a Kafka or Penstock cluster
    Create(setup::CreateArgs),
    /// Change a link's source, patterns or throttle
    Alter(setup::AlterArgs),
    /// List the links, with their lag
    List,
    /// Show a link's lag by topic, and what is stuck and why. Exits with status 1 if anything is
    Status { name: String },
    /// Compare the records on both sides. Exits with status 1 if they differ
    Verify(verify::Args),
    /// Finish the copy, take the groups' last offsets, and make the topics writable
    Promote(promote::Args),
    /// Stop reading the source until the link is resumed
    Pause { name: String },
    /// End a pause, and try the stopped partitions again
    Resume {
        name: String,
        /// Go on without the records that the source deleted before they were copied
        #[arg(long)]
        skip_deleted: bool,
    },
    /// Forget a link and its credentials. Its topics stay, and become writable
    Delete {
        name: String,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

pub fn run(Args { command, remote, output }: Args) -> Result<()> {
    let client = &mut remote.connect()?;
    match command {
        Command::Create(args) => setup::create(args, client, output),
        Command::Alter(args) => setup::alter(args, client, output),
        Command::List => status::list(client, output),
        Command::Status { name } => status::show(&name, client, output),
        Command::Verify(args) => verify::run(args, client, output),
        Command::Promote(args) => promote::run(args, client, output),
        Command::Pause { name } => change(&name, LinkAction::Pause, "Paused", client, output),
        Command::Resume { name, skip_deleted } => change(
            &name,
            LinkAction::Resume { skips_deleted: skip_deleted },
            "Resumed",
            client,
            output,
        ),
        Command::Delete { name, confirmation } => {
            if let topics @ 1.. = client.link_status(&name)?.linked().count() {
                let topics = counted(topics, "topic");
                confirmation.ask(&format!("Delete link {name}, and make its {topics} writable, without what is left to copy?"))?;
            }
            change(&name, LinkAction::Delete, "Deleted", client, output)
        }
    }
}

/// `done` says what has happened, as in "Paused".
fn change(
    name: &str,
    action: LinkAction,
    done: &str,
    client: &mut Client,
    output: Output,
) -> Result<()> {
    client.change_link(name, action)?;
    output.show(&format!("{done} link {name}."), &json!({ done.to_lowercase(): name }))
}
