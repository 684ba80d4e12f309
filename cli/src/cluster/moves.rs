//! `penstock cluster rebalance` and `drain`.

use std::num::NonZeroU64;

use anyhow::{Result, ensure};
use clap::value_parser;
use penstock_client::plan::Goal;
use penstock_client::plan::log_dirs::LogDirMove;
use penstock_client::units::{counted, show_size};
use penstock_client::{Client, Cordon};
use penstock_core::NodeId;
use serde_json::json;

use crate::confirmation::PlanFlags;
use crate::numbers::parse_throttle;
use crate::output::{Output, commas};
use crate::reassignments::{
    abridged, execute, log_dir_table, plan_json, plan_text, reassignment_table, with_progress,
};

const QUESTION: &str = "Carry out this plan?";

#[derive(clap::Args)]
pub struct RebalanceArgs {
    /// Even out each broker's own log directories instead, as after adding a disk
    #[arg(long, conflicts_with = "leaders_only")]
    log_dirs: bool,
    #[command(flatten)]
    flags: MoveFlags,
}

#[derive(clap::Args)]
pub struct DrainArgs {
    /// The ids of the brokers
    #[arg(required = true, value_name = "BROKER", value_parser = value_parser!(i32).range(0..))]
    brokers: Vec<i32>,
    /// Only cordon this log directory, and move its replicas to the broker's others. May be repeated
    #[arg(long, value_name = "PATH", conflicts_with = "leaders_only")]
    log_dir: Vec<String>,
    #[command(flatten)]
    flags: MoveFlags,
}

#[derive(clap::Args)]
struct MoveFlags {
    /// Copy at this rate on each broker, such as 50MB/s, until the moves end. Without it, the moves
    /// slow down whenever they delay clients
    #[arg(long, value_name = "RATE", value_parser = parse_throttle)]
    throttle: Option<NonZeroU64>,
    /// Cancel the moves that have not finished
    #[arg(long, conflicts_with = "throttle")]
    cancel: bool,
    /// Change only leaders, and move no data
    #[arg(long, conflicts_with_all = ["throttle", "cancel"])]
    leaders_only: bool,
    #[command(flatten)]
    plan: PlanFlags,
}

pub fn rebalance(args: RebalanceArgs, client: &mut Client, output: Output) -> Result<()> {
    let RebalanceArgs { log_dirs, flags } = args;
    let (goal, done) = match flags.leaders_only {
        _ if log_dirs => {
            let live = client.metadata(Some(&[]))?.brokers.into_iter();
            let scopes = Vec::from_iter(live.map(|broker| (broker.id, Vec::new())));
            let done = "Each broker's log directories are balanced.";
            return move_between_log_dirs(&scopes, done, &flags, client, output);
        }
        true => (Goal::RebalanceLeaders, "The leaders are balanced."),
        false => (Goal::Rebalance, "The cluster is balanced."),
    };
    reassign(goal, done.into(), &flags, client, output)
}

pub fn drain(args: DrainArgs, client: &mut Client, output: Output) -> Result<()> {
    let DrainArgs { brokers, log_dir, flags } = args;
    let brokers: Vec<_> = brokers.into_iter().map(NodeId).collect();
    if !log_dir.is_empty() {
        ensure!(brokers.len() == 1, "--log-dir takes one broker at a time");
        let broker = super::live_broker(client, brokers[0].0)?;
        let paths = client.find_log_dirs(broker, &log_dir)?;
        let done = format!("Broker {broker} holds no replicas in {}.", paths.join(", "));
        return move_between_log_dirs(&[(broker, paths)], &done, &flags, client, output);
    }
    let subject = match &brokers[..] {
        [broker] => format!("Broker {broker} holds"),
        _ => format!("Brokers {} hold", commas(&brokers)),
    };
    let (goal, done) = match flags.leaders_only {
        true => (Goal::DrainLeaders(&brokers), "no leadership that another replica can take"),
        false => (Goal::Drain(&brokers), "no replicas"),
    };
    reassign(goal, format!("{subject} {done}."), &flags, client, output)
}

fn reassign(
    goal: Goal,
    mut done: String,
    flags: &MoveFlags,
    client: &mut Client,
    output: Output,
) -> Result<()> {
    if flags.cancel {
        return cancel(goal, &flags.plan, client, output);
    }
    client.check_throttle(flags.throttle)?;
    let (plan, dry_run) = (client.plan(goal)?, flags.plan.dry_run);
    let mut text = plan_text(&plan, dry_run);
    if flags.throttle.is_some_and(|rate| rate.get() <= plan.traffic_to_copy) {
        let traffic = show_size(plan.traffic_to_copy);
        text += &format!("\nProducers add {traffic} a second, so these moves may never end.");
    }
    if flags.plan.approve(output, &text, (!plan.is_empty()).then_some(QUESTION))? {
        if let Goal::Drain(brokers) | Goal::DrainLeaders(brokers) = goal {
            for id in brokers {
                match client.set_cordon(*id, &Cordon::whole()) {
                    Err(error) if error.prevents_only_cordon() => {
                        done += &format!("\nBroker {id} is not cordoned: {error}");
                    }
                    other => other?,
                }
            }
        }
        if !plan.is_empty() {
            execute(client, &plan, flags.throttle)?;
        }
        if let Goal::Drain(brokers) = goal {
            client.require_empty(brokers)?;
        }
    }
    let closing = if plan.is_empty() { &done } else { flags.plan.closing(&done) };
    output.show(closing, &plan_json(&plan, dry_run))
}

fn cancel(goal: Goal, flags: &PlanFlags, client: &mut Client, output: Output) -> Result<()> {
    let moves = client.unfinished(goal)?;
    let table = |rows| reassignment_table(moves.iter().take(rows));
    let is_drain = matches!(goal, Goal::Drain(_));
    let (is_approved, done) = approve_cancel(moves.len(), table, is_drain, flags, output)?;
    if is_approved {
        client.cancel(&moves)?;
    }
    output.show(&done, &json!({ "dry_run": flags.dry_run, "cancelled": moves }))
}

/// Asks about cancelling `count` moves. Returns whether to go ahead, and the line to end with.
fn approve_cancel(
    count: usize,
    table: impl Fn(usize) -> String,
    is_drain: bool,
    flags: &PlanFlags,
    output: Output,
) -> Result<(bool, String)> {
    if count == 0 {
        return Ok((false, "Nothing is moving.".into()));
    }
    let (text, moves) = (abridged(count, flags.dry_run, table), counted(count, "move"));
    let is_approved = flags.approve(output, &text, Some(&format!("Cancel {moves}?")))?;
    let cordon = if is_drain { " The cordon stays until `cluster uncordon`." } else { "" };
    Ok((is_approved, flags.closing(&format!("Cancelled {moves}.{cordon}")).into()))
}

/// Each of `scopes` is a broker with the directories to empty, or with none to even them all out.
fn move_between_log_dirs(
    scopes: &[(NodeId, Vec<String>)],
    done: &str,
    flags: &MoveFlags,
    client: &mut Client,
    output: Output,
) -> Result<()> {
    let (mut moves, dry_run) = (Vec::new(), flags.plan.dry_run);
    for (broker, leaving) in scopes {
        let list = if flags.cancel { Client::log_dir_moves } else { Client::plan_log_dirs };
        moves.extend(list(client, *broker, leaving)?);
    }
    let table = |rows| log_dir_table(moves.iter().take(rows));
    let drained = Vec::from_iter(scopes.iter().filter(|(_, leaving)| !leaving.is_empty()));
    if flags.cancel {
        let (is_approved, done) =
            approve_cancel(moves.len(), table, !drained.is_empty(), &flags.plan, output)?;
        if is_approved {
            let back = |one: &LogDirMove| LogDirMove { to: one.from.clone(), ..one.clone() };
            client.alter_log_dirs(&Vec::from_iter(moves.iter().map(back)), None)?;
        }
        return output.show(&done, &json!({ "dry_run": dry_run, "cancelled": moves }));
    }
    let bytes: u64 = moves.iter().map(|one| one.size_bytes).sum();
    let text = (!moves.is_empty()).then(|| {
        let (replicas, size) = (counted(moves.len(), "replica"), show_size(bytes));
        format!("{}\n\nPlan: move {replicas} ({size}).", abridged(moves.len(), dry_run, table))
    });
    if flags.plan.approve(output, text.as_deref().unwrap_or(""), text.as_ref().map(|_| QUESTION))? {
        for (broker, leaving) in &drained {
            super::cordon::change(client, *broker, leaving, true)?;
        }
        client.alter_log_dirs(&moves, flags.throttle)?;
        with_progress(|report| client.await_log_dirs(&moves, report))?;
        for (broker, leaving) in drained {
            client.require_empty_log_dirs(*broker, leaving)?;
        }
    }
    let closing = if moves.is_empty() { done } else { flags.plan.closing(done) };
    output.show(closing, &json!({ "dry_run": dry_run, "moves": moves, "bytes_to_copy": bytes }))
}
