//! Shows a reassignment plan and its progress.

use std::num::NonZeroU64;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use penstock_client::plan::Reassignment;
use penstock_client::plan::log_dirs::LogDirMove;
use penstock_client::units::{counted, show_size};
use penstock_client::{Client, Plan, Progress};
use serde_json::{Value, json};

use crate::output::{cells, commas, table};

/// Longer tables are truncated, except in a dry run.
pub const ROWS_SHOWN: usize = 20;
const BAR: &str = "[{bar:30}] {percent:>3}%  {msg}  {elapsed}";

pub fn reassignment_table<'a>(reassignments: impl Iterator<Item = &'a Reassignment>) -> String {
    let rows = reassignments.map(|Reassignment { id, from, to, .. }| {
        [id.topic.clone(), id.index.to_string(), commas(from), commas(to)]
    });
    table(["TOPIC", ">PARTITION", "FROM", "TO"], rows)
}

/// A plan's table of `count` rows. `table` is given how many of them to show.
pub fn abridged(count: usize, is_whole: bool, table: impl Fn(usize) -> String) -> String {
    match count.checked_sub(ROWS_SHOWN).filter(|_| !is_whole) {
        Some(more @ 1..) => {
            format!("{}\nand {more} more, which --dry-run lists", table(ROWS_SHOWN))
        }
        _ => table(count),
    }
}

pub fn plan_text(plan: &Plan, is_whole: bool) -> String {
    let mut lines = Vec::new();
    let count = plan.all_reassignments().count();
    if count > 0 {
        lines.push(abridged(count, is_whole, |rows| {
            reassignment_table(plan.all_reassignments().take(rows))
        }));
        lines.push(format!(
            "\nPlan: change {} and copy {} ({}).",
            counted(count, "partition"),
            counted(plan.all_reassignments().flat_map(Reassignment::added).count(), "replica"),
            show_size(plan.bytes_to_copy)
        ));
    }
    if !plan.in_progress.is_empty() {
        let reassignments = counted(plan.in_progress.len(), "reassignment");
        lines.push(format!("Already in progress: {reassignments}."));
    }
    if !plan.elections.is_empty() {
        let partitions = counted(plan.elections.len(), "partition");
        lines.push(format!("Leadership of {partitions} will pass to the first replica."));
    }
    lines.join("\n")
}

pub fn plan_json(plan: &Plan, dry_run: bool) -> Value {
    json!({
        "dry_run": dry_run,
        "moves": Vec::from_iter(plan.all_reassignments()),
        "elections": plan.elections,
        "bytes_to_copy": plan.bytes_to_copy,
    })
}

pub fn log_dir_table<'a>(moves: impl Iterator<Item = &'a LogDirMove>) -> String {
    let rows = moves.map(|LogDirMove { id, broker, from, to, size_bytes }| {
        cells([&id.topic, &id.index, broker, from, to, &show_size(*size_bytes)])
    });
    table(["TOPIC", ">PARTITION", ">BROKER", "FROM", "TO", ">SIZE"], rows)
}

pub fn execute(client: &mut Client, plan: &Plan, throttle: Option<NonZeroU64>) -> Result<()> {
    with_progress(|report| client.execute(plan, throttle, report))
}

/// Runs `work`, with a progress bar on standard error if that is a terminal.
pub fn with_progress(
    work: impl FnOnce(&dyn Fn(Progress)) -> penstock_client::Result<()>,
) -> Result<()> {
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template(BAR)?.progress_chars("=> "));
    let outcome = work(&|progress| {
        let Progress { reassignments: count, reassignments_done: done, bytes, bytes_done } =
            progress;
        // Each reassignment counts as one byte more, so that empty partitions advance the bar too.
        bar.set_length(bytes + count as u64);
        bar.set_position(bytes_done + done as u64);
        let (copied, all) = (show_size(bytes_done), show_size(bytes));
        bar.set_message(format!("{done}/{count} partitions, {copied} of {all}"));
    });
    bar.finish_and_clear();
    Ok(outcome?)
}
