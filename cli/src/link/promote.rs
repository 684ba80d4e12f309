//! `penstock link promote`.

use std::collections::BTreeSet;

use anyhow::Result;
use indicatif::ProgressBar;
use penstock_client::Client;
use penstock_client::links::Promoted;
use penstock_client::units::counted;
use serde_json::{Value, json};

use crate::output::{Output, cells, or_dash, printable, table};

#[derive(clap::Args)]
pub struct Args {
    name: String,
    /// The topics to promote. Without any, all are, and the link stops reading its source
    topics: Vec<String>,
    /// Promote at once, without what is left to copy, for a source that is gone
    #[arg(long)]
    force: bool,
}

pub fn run(Args { name, topics, force }: Args, client: &mut Client, output: Output) -> Result<()> {
    let spinner = ProgressBar::new_spinner();
    let outcome = client.promote(&name, &topics, force, |why| spinner.set_message(printable(why)));
    spinner.finish_and_clear();
    let (promoted, before) = outcome?;
    let left = |it: &Promoted| Some((it.source_end? - it.offset?).max(0));
    let names = BTreeSet::from_iter(promoted.iter().map(|it| &it.id.topic));
    let mut lines = Vec::new();
    if force && !promoted.is_empty() {
        let rows = promoted.iter().map(|it| {
            cells([
                &it.id.topic,
                &it.id.index,
                &or_dash(it.offset),
                &or_dash(it.source_end),
                &or_dash(left(it)),
            ])
        });
        lines.push(table(
            ["TOPIC", ">PARTITION", ">STOPPED AT", ">LAST SEEN END", ">NOT COPIED"],
            rows,
        ));
        lines.push("\nThe source may have taken more records after it was last seen.".into());
    }
    lines.extend(promoted.iter().filter(|it| it.aborted_transactions > 0).map(|it| {
        format!("Aborted {} in {}.", counted(it.aborted_transactions, "open transaction"), it.id)
    }));
    lines.push(format!(
        "{}Promoted {}.",
        super::status::remarks(&before),
        counted(names.len(), "topic")
    ));
    let partitions = promoted.iter().map(|it| {
        json!({
            "topic": it.id.topic,
            "partition": it.id.index,
            "offset": it.offset,
            "source_end_offset": it.source_end,
            "aborted_transactions": it.aborted_transactions,
        })
    });
    let document = json!({ "promoted": names, "partitions": Value::from_iter(partitions), "notices": before.notices() });
    output.show(&lines.join("\n"), &document)
}
