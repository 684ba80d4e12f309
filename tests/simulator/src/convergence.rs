//! Checks that the cluster converges once the faults stop: every node is up with the same image,
//! the right controllers vote, every move has ended, every ISR is full, all damage is repaired, the
//! replicas' logs are identical but for compaction and deletion, no deleted topic has a directory,
//! and the clients have finished.

use std::path::PathBuf;

use penstock_core::batch::Header;
use penstock_core::metadata::{Member, Partition};
use penstock_core::{NodeId, Offset};
use penstock_storage::disk::Disk;
use penstock_storage::partition_dir;

use crate::check::bucket;
use crate::check::logs::{self, StoredLog};
use crate::client::Client;
use crate::environment::Environment;
use crate::node::Machine;
use crate::plan::LOG_DIRS;

/// Returns each partition's log and the offset from which it is complete, or the reason why the cluster has not converged.
pub fn converged_logs(
    machines: &[Machine],
    clients: &[Client],
    env: &Environment,
) -> Result<(Vec<Vec<Header>>, Vec<Offset>), String> {
    check_nodes(machines, env)?;
    if let Some(flip) = env
        .flips
        .iter()
        .find(|flip| flip.needs_repair(&env.checks) && flip.is_on(&machines[flip.node].disk))
    {
        return Err(format!("node {} still has a flipped bit in {:?}", flip.node, flip.path));
    }
    let state = |index| &**env.checks.partition(index).expect("the topic exists");
    let states: Vec<_> = (0..env.plan.partitions).map(state).collect();
    let is_whole = |it: &Partition| it.isr.len() == it.replicas.len() && !it.is_reassigning();
    for topic in env.checks.newest.topics.values() {
        if let Some((id, state)) = topic.iter().find(|(_, state)| !is_whole(state)) {
            return Err(format!("{}-{} is {state:?}", topic.name, id.index));
        }
        let is_weak = |it: &Partition| {
            env.checks.newest.min_isr(topic, it) < env.plan.min_isr.min(it.replicas.len())
        };
        if topic.iter().any(|(_, state)| is_weak(state)) {
            return Err(format!(
                "{} has a lower minimum ISR than the brokers' files set",
                topic.name
            ));
        }
    }
    let check_clients =
        |ends| clients.iter().find_map(|it| it.unfinished(ends)).map_or(Ok(()), Err);
    check_clients(None)?;
    if env.plan.group.is_some() {
        env.checks.groups.unsettled(env.plan.partitions).map_or(Ok(()), Err)?;
    }
    // A copy that a failing disk would not let go of stays until the next start.
    machines.iter().filter(|machine| !machine.was_full).try_for_each(check_futures)?;
    // Feature level 1 keeps no record of deletions.
    if env.plan.recreates_topic && !env.plan.has_old_nodes {
        machines.iter().try_for_each(|machine| check_deleted_dirs(machine, env))?;
    }
    bucket::has_only_live_topics(&env.bucket, &env.checks.newest)?;
    let logs =
        states.iter().enumerate().map(|(index, state)| agreed_log(index, state, machines, env));
    let (logs, starts, ends): (Vec<_>, Vec<_>, Vec<_>) = logs.collect::<Result<_, _>>()?;
    check_clients(Some(&ends))?;
    Ok((logs, starts))
}

fn check_futures(machine: &Machine) -> Result<(), String> {
    let mut names =
        LOG_DIRS.iter().flat_map(|dir| machine.disk.list(dir.as_ref()).unwrap_or_default());
    match names.find(|name| name.ends_with("-future")) {
        Some(name) => Err(format!("node {} still has {name}", machine.incarnation.node)),
        None => Ok(()),
    }
}

fn check_deleted_dirs(machine: &Machine, env: &Environment) -> Result<(), String> {
    let dirs: Vec<_> = LOG_DIRS[..env.plan.log_dirs].iter().map(PathBuf::from).collect();
    let found = partition_dir::scan(&machine.disk, &dirs).map_err(|error| error.to_string())?;
    let is_deleted = |id| !env.checks.newest.topics.contains_key(&id);
    match found.partitions.iter().find(|dir| dir.topic.is_some_and(is_deleted)) {
        Some(dir) => Err(format!("node {} still has {:?}", machine.incarnation.node, dir.path)),
        None => Ok(()),
    }
}

fn check_nodes(machines: &[Machine], env: &Environment) -> Result<(), String> {
    let newest = &env.checks.newest;
    for (node, machine) in machines.iter().enumerate() {
        let control = machine.control().filter(|_| !machine.is_stopping());
        let control = control.ok_or_else(|| format!("node {node} is not up"))?;
        if control.image().index != newest.index {
            return Err(format!(
                "node {node} has image {} of {}",
                control.image().index,
                newest.index
            ));
        }
        let serves =
            control.status().broker_epoch.is_some() && newest.is_active(NodeId(node as i32));
        if env.plan.brokers.contains(&node) && !serves {
            return Err(format!("broker {node} is fenced or not registered"));
        }
    }
    let is_right = |member: &Member| {
        let node = member.raft_id.node();
        member.votes == *newest.should_vote.get(&node).unwrap_or(&(node.0 < env.plan.voters as i32))
    };
    if newest.quorum.len() != env.plan.controllers() || !newest.quorum.iter().all(is_right) {
        return Err(format!("the quorum is {:?}", newest.quorum));
    }
    Ok(())
}

/// The batches that compaction must leave alone, the offset from which every replica has them, and
/// the log's end.
fn agreed_log(
    index: usize,
    state: &Partition,
    machines: &[Machine],
    env: &Environment,
) -> Result<(Vec<Header>, Offset, Offset), String> {
    let read =
        |node: &NodeId| logs::read(&machines[node.0 as usize].disk, index, env.plan.compacts);
    let all: Vec<_> = state.replicas.iter().map(read).collect();
    let start = all.iter().map(|log| log.first).max().expect("a partition has a replica");
    let permanent = |log: &StoredLog| -> Vec<_> {
        log.headers()
            .filter(|it| it.base_offset() >= start && env.checks.is_permanent(it))
            .collect()
    };
    let (first, end) = (permanent(&all[0]), all[0].end);
    for (log, node) in all.iter().zip(&state.replicas).skip(1) {
        let other = permanent(log);
        let length = first.len().max(other.len());
        if let Some(at) = (0..length).find(|at| first.get(*at) != other.get(*at)) {
            let brief = |it: &Header| (it.base_offset(), it.leader_epoch(), it.crc());
            let (ours, theirs) = (first.get(at).map(brief), other.get(at).map(brief));
            return Err(format!(
                "the offset, epoch and checksum of batch {at} of partition {index} are {ours:?} on \
                 node {} and {theirs:?} on node {node}",
                state.replicas[0]
            ));
        }
        if log.end != end {
            return Err(format!("replicas of partition {index} end at {end} and at {}", log.end));
        }
        let kept = start.max(env.checks.deletions.requested[index]);
        // At feature level 1 each replica removes tombstones without asking the others.
        if env.plan.compacts
            && !env.plan.has_old_nodes
            && !env.plan.allows_data_loss
            && log.table(kept) != all[0].table(kept)
        {
            let first = state.replicas[0];
            return Err(format!("partition {index} has other keys on node {node} than on {first}"));
        }
    }
    if !env.plan.is_tiered() {
        return Ok((first, start, end));
    }
    // Lost data may leave a transaction hanging, which holds back the uploads.
    let due = if env.plan.allows_data_loss { start } else { end };
    let uploaded = bucket::batches(&env.bucket, env.checks.partition_id(index), state, due)?;
    let log_start = state.remote.as_ref().map_or(Offset(0), |remote| remote.start);
    let uploaded_end = state.remote.as_ref().map_or(Offset(0), |remote| remote.end());
    let in_both = |it: &&Header| {
        (start..uploaded_end).contains(&it.base_offset()) && it.next_offset() > log_start
    };
    if !uploaded.iter().filter(in_both).eq(first.iter().filter(in_both)) {
        return Err(format!(
            "partition {index} has other batches in the bucket than on its replicas"
        ));
    }
    Ok((uploaded, log_start, end))
}
