//! `penstock txn abort`.

use anyhow::{Result, bail};
use clap::ArgGroup;
use penstock_client::{Client, TopicPartition};
use penstock_core::Offset;

use super::describe;
use super::show::{hanging_json, open_transactions_table, transaction_json, warn_offline};
use crate::confirmation::PlanFlags;
use crate::output::{Output, printable};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("target").required(true))]
pub struct Args {
    /// The transactional id whose transaction is to be aborted, and whose producer fenced
    #[arg(group = "target", conflicts_with_all = ["partition", "start_offset"])]
    id: Option<String>,
    /// The topic of a hanging transaction
    #[arg(short, long, group = "target", value_name = "NAME", requires = "partition")]
    topic: Option<String>,
    /// The partition of a hanging transaction
    #[arg(short, long, value_name = "N", requires = "topic")]
    partition: Option<i32>,
    /// The offset of the transaction's first record. Needed if the partition has several hanging
    /// transactions
    #[arg(long, value_name = "OFFSET", requires = "topic")]
    #[arg(value_parser = clap::value_parser!(i64).range(0..))]
    start_offset: Option<i64>,
    #[command(flatten)]
    plan_flags: PlanFlags,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let Args { id, topic, partition, start_offset, plan_flags } = args;
    let (subject, mut json) = match (id, topic.zip(partition)) {
        (Some(id), _) => {
            let (transaction, offline) = client.transaction(&id)?;
            transaction.require_ongoing()?;
            warn_offline(&offline);
            let subject = format!("the transaction of {}", printable(&id));
            let question = format!("Abort {subject}, and fence its producer?");
            if plan_flags.approve(output, &describe::text(&transaction), Some(&question))? {
                client.abort_transaction(&transaction)?;
            }
            (subject, transaction_json(&transaction))
        }
        (None, Some((topic, index))) => {
            let id = TopicPartition::new(&topic, index);
            let open_txn = client.hanging_in(&id, start_offset.map(Offset))?;
            let subject = format!("the hanging transaction at offset {} of {id}", open_txn.start);
            let text = open_transactions_table([&open_txn]);
            if plan_flags.approve(output, &text, Some(&format!("Abort {subject}?")))? {
                client.abort_hanging(&open_txn)?;
            }
            (subject, hanging_json(&open_txn))
        }
        (None, None) => bail!("give a transactional id, or --topic and --partition"),
    };
    json["dry_run"] = plan_flags.dry_run.into();
    output.show(plan_flags.closing(&format!("Aborted {subject}.")), &json)
}
