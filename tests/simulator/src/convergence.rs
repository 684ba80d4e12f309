//! Checks that the cluster converges once the faults stop: every node is up with the same image,
//! every voter votes, every reassignment has ended, every ISR is full, all damage is repaired, the
//! replicas' logs are identical but for compaction, and the clients have finished.

use penstock_core::Offset;
use penstock_core::batch::Header;
use penstock_core::metadata::Partition;

use crate::check::logs;
use crate::client::Client;
use crate::environment::Environment;
use crate::node::Machine;

/// Returns each partition's log, or the reason why the cluster has not converged.
pub fn converged_logs(
    machines: &[Machine],
    clients: &[Client],
    env: &Environment,
) -> Result<Vec<Vec<Header>>, String> {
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
    }
    let check_clients =
        |ends| clients.iter().find_map(|it| it.unfinished(ends)).map_or(Ok(()), Err);
    check_clients(None)?;
    let logs =
        states.iter().enumerate().map(|(index, state)| agreed_log(index, state, machines, env));
    let (logs, ends): (Vec<_>, Vec<_>) = logs.collect::<Result<_, _>>()?;
    check_clients(Some(&ends))?;
    Ok(logs)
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
        let serves = control.status().broker_epoch.is_some()
            && newest.is_active(penstock_core::NodeId(node as i32));
        if env.plan.brokers.contains(&node) && !serves {
            return Err(format!("broker {node} is fenced or not registered"));
        }
    }
    if newest.quorum.len() != env.plan.voters || newest.quorum.iter().any(|it| !it.votes) {
        return Err(format!("the quorum is {:?}", newest.quorum));
    }
    Ok(())
}

/// The batches that compaction must leave alone, and the log's end.
fn agreed_log(
    index: usize,
    state: &Partition,
    machines: &[Machine],
    env: &Environment,
) -> Result<(Vec<Header>, Offset), String> {
    let read = |position: usize| {
        let disk = &machines[state.replicas[position].0 as usize].disk;
        let mut log = logs::read(disk, index, env.plan.compacts);
        let end = log.last().map(Header::next_offset).unwrap_or_default();
        log.retain(|batch| env.checks.is_permanent(batch));
        (log, end)
    };
    let (first, end) = read(0);
    for position in 1..state.replicas.len() {
        let (other, other_end) = read(position);
        let length = first.len().max(other.len());
        if let Some(at) = (0..length).find(|at| first.get(*at) != other.get(*at)) {
            let brief = |it: &Header| (it.base_offset(), it.leader_epoch(), it.crc());
            let (ours, theirs) = (first.get(at).map(brief), other.get(at).map(brief));
            return Err(format!(
                "the offset, epoch and checksum of batch {at} of partition {index} are {ours:?} on \
                 node {} and {theirs:?} on node {}",
                state.replicas[0], state.replicas[position]
            ));
        }
        if other_end != end {
            return Err(format!("replicas of partition {index} end at {end} and at {other_end}"));
        }
    }
    Ok((first, end))
}
