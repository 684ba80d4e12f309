//! Once faults stop: every node is up with the same image, every voter votes, every move has ended,
//! every ISR is full, all damage is repaired, the replicas' logs are identical but for compaction,
//! and clients have written and read it all.

use penstock_core::Offset;
use penstock_core::batch::Header;
use penstock_core::metadata::Partition;

use super::logs;
use crate::client::Client;
use crate::node::Machine;
use crate::stage::Stage;

/// Each partition's log, or what still stands in the way.
pub fn settled_logs(
    machines: &[Machine],
    clients: &[Client],
    stage: &Stage,
) -> Result<Vec<Vec<Header>>, String> {
    check_nodes(machines, stage)?;
    if let Some(flip) = stage
        .flips
        .iter()
        .find(|flip| flip.must_heal(&stage.checks) && flip.is_on(&machines[flip.node].disk))
    {
        return Err(format!("node {} still has a flipped bit in {:?}", flip.node, flip.path));
    }
    let state = |index| &**stage.checks.partition(index).expect("the topic exists");
    let states: Vec<_> = (0..stage.plan.partitions).map(state).collect();
    let is_whole = |it: &Partition| it.isr.len() == it.replicas.len() && !it.is_reassigning();
    for topic in stage.checks.newest.topics.values() {
        if let Some((id, state)) = topic.iter().find(|(_, state)| !is_whole(state)) {
            return Err(format!("{}-{} is {state:?}", topic.name, id.index));
        }
    }
    let check_clients =
        |ends| clients.iter().find_map(|it| it.unfinished(ends)).map_or(Ok(()), Err);
    check_clients(None)?;
    let logs =
        states.iter().enumerate().map(|(index, state)| agreed_log(index, state, machines, stage));
    let (logs, ends): (Vec<_>, Vec<_>) = logs.collect::<Result<_, _>>()?;
    check_clients(Some(&ends))?;
    Ok(logs)
}

fn check_nodes(machines: &[Machine], stage: &Stage) -> Result<(), String> {
    let newest = &stage.checks.newest;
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
        if stage.plan.brokers.contains(&node) && !serves {
            return Err(format!("broker {node} is fenced or not registered"));
        }
    }
    if newest.quorum.len() != stage.plan.voters || newest.quorum.iter().any(|it| !it.votes) {
        return Err(format!("the quorum is {:?}", newest.quorum));
    }
    Ok(())
}

/// The batches that compaction must leave alone, and the log's end.
fn agreed_log(
    index: usize,
    state: &Partition,
    machines: &[Machine],
    stage: &Stage,
) -> Result<(Vec<Header>, Offset), String> {
    let read = |place: usize| {
        let disk = &machines[state.replicas[place].0 as usize].disk;
        let mut log = logs::read(disk, index, stage.plan.compacts);
        let end = log.last().map(Header::next_offset).unwrap_or_default();
        log.retain(|batch| stage.checks.is_permanent(batch));
        (log, end)
    };
    let (first, end) = read(0);
    for place in 1..state.replicas.len() {
        let (other, other_end) = read(place);
        let length = first.len().max(other.len());
        if let Some(at) = (0..length).find(|at| first.get(*at) != other.get(*at)) {
            let brief = |it: &Header| (it.base_offset(), it.leader_epoch(), it.crc());
            let (ours, theirs) = (first.get(at).map(brief), other.get(at).map(brief));
            return Err(format!(
                "the offset, epoch and checksum of batch {at} of partition {index} are {ours:?} on \
                 node {} and {theirs:?} on node {}",
                state.replicas[0], state.replicas[place]
            ));
        }
        if other_end != end {
            return Err(format!("replicas of partition {index} end at {end} and at {other_end}"));
        }
    }
    Ok((first, end))
}
