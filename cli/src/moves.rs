//! Shows a plan to move replicas, and its progress.

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use penstock_client::plan::Move;
use penstock_client::units::{counted, show_size};
use penstock_client::{Client, Plan, Progress};
use serde_json::{Value, json};

use crate::output::{commas, table};

/// Longer tables are cut, except in a dry run.
pub const ROWS_SHOWN: usize = 20;
const BAR: &str = "[{bar:30}] {percent:>3}%  {msg}  {elapsed}";

pub fn move_table<'a>(moves: impl Iterator<Item = &'a Move>) -> String {
    let rows = moves.map(|Move { id, from, to }| {
        [id.topic.clone(), id.index.to_string(), commas(from), commas(to)]
    });
    table(["TOPIC", ">PARTITION", "FROM", "TO"], rows)
}

pub fn move_json(Move { id, from, to }: &Move) -> Value {
    json!({ "topic": id.topic, "partition": id.index, "from": from, "to": to })
}

pub fn plan_text(plan: &Plan, is_whole: bool) -> String {
    let mut lines = Vec::new();
    let count = plan.all_moves().count();
    if count > 0 {
        let shown = if is_whole { count } else { ROWS_SHOWN };
        lines.push(move_table(plan.all_moves().take(shown)));
        if count > shown {
            lines.push(format!("and {} more, which --dry-run lists", count - shown));
        }
        lines.push(format!(
            "\nPlan: change {} and copy {} ({}).",
            counted(count, "partition"),
            counted(plan.all_moves().flat_map(Move::added).count(), "replica"),
            show_size(plan.bytes_to_copy)
        ));
    }
    if !plan.under_way.is_empty() {
        lines.push(format!("Already under way: {}.", counted(plan.under_way.len(), "move")));
    }
    if !plan.elections.is_empty() {
        lines.push(format!(
            "Leadership of {} will pass to the first replica.",
            counted(plan.elections.len(), "partition")
        ));
    }
    lines.join("\n")
}

pub fn plan_json(plan: &Plan, dry_run: bool) -> Value {
    let elections =
        plan.elections.iter().map(|id| json!({ "topic": id.topic, "partition": id.index }));
    json!({
        "dry_run": dry_run,
        "moves": Value::from_iter(plan.all_moves().map(move_json)),
        "elections": Value::from_iter(elections),
        "bytes_to_copy": plan.bytes_to_copy,
    })
}

/// The bar is on standard error, and only if that is a terminal.
pub fn carry_out(client: &mut Client, plan: &Plan) -> Result<()> {
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template(BAR)?.progress_chars("=> "));
    let outcome = client.carry_out(plan, |Progress { moves, moves_done, bytes, bytes_done }| {
        // Each move counts a little by itself, so that empty partitions advance the bar too.
        bar.set_length(bytes + moves as u64);
        bar.set_position(bytes_done + moves_done as u64);
        let (copied, all) = (show_size(bytes_done), show_size(bytes));
        bar.set_message(format!("{moves_done}/{moves} partitions, {copied} of {all}"));
    });
    bar.finish_and_clear();
    Ok(outcome?)
}
