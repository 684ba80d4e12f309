//! Injects the faults. A fault's end is drawn when it starts, so the end of the last one is known.
//!
//! Only data loss is limited. A broker is *lossy* from when its disk is wiped, fails a sync, or
//! loses power without `flush.messages=1`, until it is back in the ISR of all its partitions. Fewer
//! brokers than `min.insync.replicas` are lossy at once, unless the plan allows data loss. All
//! [flipped bits](bit_flips) together count as one lossy broker. A voter is wiped only while every
//! voter is up and knows that the last wiped voter has its vote back.

pub mod ailments;
mod bit_flips;

use penstock_core::metadata::RaftId;
use penstock_core::{Millis, NodeId};

use crate::actor::Actor;
use crate::environment::{Environment, Errand, Event, HOSTS};
use crate::node::{Machine, Scope, Termination};
use crate::plan::{MAX_NODES, pick};

#[derive(Clone, Copy, Debug)]
enum Fault {
    Reset,
    CutOneWay,
    /// Cuts a node off from the other nodes, in one direction or both. Clients still reach it.
    Isolate,
    PauseNode,
    PauseShard,
    /// All storage, one log directory or one partition's files hang.
    Hang,
    SlowDisk,
    FailWrites,
    FailSync,
    FlipBit,
    ColdCache,
    Stop,
    Kill,
    PowerCut,
    Wipe,
    /// Every broker goes down, and as many as the limit allows lose power.
    Blackout,
    /// A broker goes down, and meanwhile one of its replicas is moved away and back.
    MoveAwayAndBack,
}

/// Each fault, with its name in the totals and its usual weight.
const FAULTS: [(Fault, &str, usize); 17] = [
    (Fault::Reset, "faults: connections reset", 2),
    (Fault::CutOneWay, "faults: one-way partitions", 3),
    (Fault::Isolate, "faults: nodes isolated", 4),
    (Fault::PauseNode, "faults: nodes paused", 2),
    (Fault::PauseShard, "faults: shards paused", 2),
    (Fault::Hang, "faults: disks hung", 4),
    (Fault::SlowDisk, "faults: disks slowed", 1),
    (Fault::FailWrites, "faults: failing writes", 2),
    (Fault::FailSync, "faults: failed syncs", 2),
    (Fault::FlipBit, "faults: bits flipped", 8),
    (Fault::ColdCache, "faults: cold page caches", 1),
    (Fault::Stop, "faults: clean restarts", 3),
    (Fault::Kill, "faults: kill -9", 4),
    (Fault::PowerCut, "faults: power cuts", 4),
    (Fault::Wipe, "faults: disks wiped", 2),
    (Fault::Blackout, "faults: blackouts", 1),
    (Fault::MoveAwayAndBack, "faults: replicas moved away and back", 2),
];

pub struct Faults {
    /// The faults to draw from, repeated by weight. Each seed leaves some kinds out, so that the
    /// other kinds are frequent enough to overlap.
    weighted: Vec<(Fault, &'static str)>,
    usual_gap_ms: Millis,
    until: Millis,
    last_end: Millis,
    lossy: Vec<usize>,
    wiped_voter: Option<RaftId>,
}

impl Faults {
    pub fn begin(env: &mut Environment) -> Self {
        let mut weighted = vec![(FAULTS[0].0, FAULTS[0].1)];
        for (fault, name, weight) in FAULTS {
            let weight = weight * pick(&mut env.rng, &[0, 1, 1, 3]);
            weighted.extend(std::iter::repeat_n((fault, name), weight));
        }
        let now = env.clock.now;
        env.clock.schedule(now + env.rng.u64(..300), Event::Fault);
        let usual_gap_ms = pick(&mut env.rng, &[300, 600]) * env.plan.fault_spacing;
        let until = now + env.plan.fault_phase_ms;
        Self {
            weighted,
            usual_gap_ms,
            until,
            last_end: until,
            lossy: Vec::new(),
            wiped_voter: None,
        }
    }

    pub fn inject_next(&mut self, machines: &mut [Machine], env: &mut Environment) {
        let now = env.clock.now;
        if now >= self.until {
            for machine in machines.iter_mut().filter(|it| it.is_old || it.stays_old) {
                machine.stays_old = false;
                machine.end(Termination::Exit, now + 1, env);
            }
            env.faults_end_at = self.last_end.max(now);
            return tracing::info!("the last fault ends at {}", env.faults_end_at);
        }
        self.lossy.retain(|node| !has_recovered(&machines[*node], env));
        let mut flips = std::mem::take(&mut env.flips);
        flips.retain(|it| {
            it.is_on(&machines[it.node].disk) || !has_recovered(&machines[it.node], env)
        });
        env.flips = flips;
        let ((fault, name), node) = (pick(&mut env.rng, &self.weighted), pick_node(machines, env));
        upgrade_some(machines, env);
        let longest_ms = pick(&mut env.rng, &[60, 400, 1500, 1500]);
        // A replica stays away until the others may have removed tombstones.
        let is_long = matches!(fault, Fault::MoveAwayAndBack) && env.plan.compacts;
        let end = now + if is_long { 2500 } else { env.rng.u64(1..longest_ms) };
        if self.inject(fault, node, end, machines, env) {
            tracing::info!("FAULT {fault:?} on node {node} until {end}");
            env.totals.add(name, 1);
            self.last_end = self.last_end.max(end);
        }
        let gap_ms = pick(&mut env.rng, &[30, self.usual_gap_ms, self.usual_gap_ms]);
        env.clock.schedule(now + env.rng.u64(..gap_ms), Event::Fault);
    }

    /// Injects one fault. Returns false if the fault is not possible now.
    fn inject(
        &mut self,
        fault: Fault,
        node: usize,
        end: Millis,
        machines: &mut [Machine],
        env: &mut Environment,
    ) -> bool {
        let now = env.clock.now;
        match fault {
            Fault::PowerCut if self.may_cut_power(node, env) => {
                machines[node].end(Termination::PowerCut, end, env);
            }
            Fault::Wipe if self.may_wipe(node, machines, env) => {
                machines[node].end(Termination::Wipe, end, env);
            }
            Fault::FailSync
                if machines[node].control().is_some() && self.may_cut_power(node, env) =>
            {
                machines[node].fail_next_sync();
                // A busy control thread gives the shards time to act after the failure.
                env.clock
                    .pause(Actor::Control(node), pick(&mut env.rng, &[now, end.min(now + 300)]));
                env.clock.schedule(end, Event::RepairDisk(node));
            }
            Fault::FlipBit
                if !env.plan.allows_data_loss
                    && !env.plan.has_retention()
                    && !env.plan.is_tiered()
                    // A flip is tracked by its file's path, which a move changes.
                    && !env.plan.has_mover
                    && self.lossy.len() + 1 < env.plan.min_isr =>
            {
                let mut flips = std::mem::take(&mut env.flips);
                let before = flips.len();
                for _ in 0..pick(&mut env.rng, &[1, 3, 6]) {
                    flips.extend(bit_flips::flip(machines, &flips, env));
                }
                flips.iter().for_each(|flip| machines[flip.node].was_harmed = true);
                env.flips = flips;
                return env.flips.len() > before;
            }
            Fault::PowerCut | Fault::Wipe | Fault::FailSync | Fault::FlipBit => return false,
            Fault::Blackout => {
                let mut brokers: Vec<_> = env.plan.brokers.clone().collect();
                env.rng.shuffle(&mut brokers);
                for node in brokers {
                    let is_cut = self.may_cut_power(node, env);
                    let termination =
                        if is_cut { Termination::PowerCut } else { Termination::Exit };
                    machines[node].end(termination, env.rng.u64(now..=end), env);
                }
            }
            Fault::MoveAwayAndBack => return move_away_and_back(&mut machines[node], end, env),
            Fault::CutOneWay => {
                let other = (node + env.rng.usize(1..HOSTS)) % HOSTS;
                let other = if other < MAX_NODES { other % env.plan.nodes } else { other };
                let (from, to) = pick(&mut env.rng, &[(node, other), (other, node)]);
                env.network.cut(from, to, end);
            }
            Fault::Isolate => {
                let (out, back) = pick(&mut env.rng, &[(end, end), (end, 0), (0, end)]);
                for other in (0..env.plan.nodes).filter(|other| *other != node) {
                    env.network.cut(node, other, out);
                    env.network.cut(other, node, back);
                }
            }
            _ if machines[node].control().is_none() => return false,
            _ => inject_into_process(fault, &mut machines[node], end, env),
        }
        true
    }

    /// Marks the node as lossy. Returns false if too many brokers are lossy already.
    fn mark_lossy(&mut self, node: usize, env: &Environment) -> bool {
        let plan = &env.plan;
        if plan.allows_data_loss || !plan.brokers.contains(&node) || self.lossy.contains(&node) {
            return true;
        }
        let has_room = self.lossy.len() + usize::from(!env.flips.is_empty()) + 1 < plan.min_isr;
        self.lossy.extend(has_room.then_some(node));
        has_room
    }

    fn may_cut_power(&mut self, node: usize, env: &Environment) -> bool {
        env.plan.flushes_every_write || self.mark_lossy(node, env)
    }

    fn may_wipe(&mut self, node: usize, machines: &[Machine], env: &Environment) -> bool {
        let (voters, quorum) = (env.plan.voters, &env.checks.newest.quorum);
        if env.plan.changes_voters {
            return false;
        } else if node >= voters {
            return self.mark_lossy(node, env);
        }
        let agrees = |it: &Machine| it.control().is_some_and(|it| it.image().quorum == *quorum);
        let is_whole = voters > 1
            && quorum.len() == voters
            && quorum.iter().all(|it| it.votes && Some(it.raft_id) != self.wiped_voter)
            && machines[..voters].iter().all(agrees);
        let may = is_whole && self.mark_lossy(node, env);
        if may {
            let mut ids = quorum.iter().map(|member| member.raft_id);
            self.wiped_voter = ids.find(|id| id.node() == NodeId(node as i32));
        }
        may
    }
}

fn inject_into_process(fault: Fault, machine: &mut Machine, end: Millis, env: &mut Environment) {
    let node = machine.incarnation.node;
    match fault {
        Fault::Reset => {
            let odds = pick(&mut env.rng, &[1, 3]);
            for socket in env.network.open_sockets(node) {
                if env.rng.u8(..odds) == 0 {
                    env.reset(socket);
                }
            }
        }
        Fault::PauseNode => {
            Actor::threads_of(node).for_each(|thread| env.clock.pause(thread, end));
            machine.hang(Scope::Everything, end);
        }
        Fault::PauseShard => env.clock.pause(Actor::Shard(node, env.rng.usize(..2)), end),
        Fault::Hang => {
            let dir = Scope::Dir(env.rng.usize(..env.plan.log_dirs));
            let index = env.rng.usize(..env.plan.partitions);
            let partition = Scope::Partition(env.checks.partition_id(index));
            machine.hang(pick(&mut env.rng, &[Scope::Everything, dir, dir, partition]), end);
        }
        Fault::SlowDisk => machine.slow_down(end),
        Fault::FailWrites => {
            machine.fail_writes_after(env.rng.u64(..12));
            env.clock.schedule(end, Event::RepairDisk(node));
        }
        Fault::ColdCache => {
            machine.disk.set_cold(true);
            env.clock.schedule(end, Event::RepairDisk(node));
        }
        Fault::Stop => machine.stop(end, env),
        Fault::Kill => machine.end(Termination::Exit, end, env),
        _ => unreachable!("the others need no process"),
    }
}

fn move_away_and_back(machine: &mut Machine, end: Millis, env: &mut Environment) -> bool {
    let (node, index) = (machine.incarnation.node, env.rng.usize(..env.plan.partitions));
    let replicas = &env.checks.partition(index).expect("the topic exists").replicas;
    let all: Vec<_> = replicas.iter().map(|id| id.0 as usize).collect();
    let others: Vec<_> = all.iter().copied().filter(|id| *id != node).collect();
    if others.len() == all.len() || others.len() < env.plan.min_isr {
        return false;
    }
    machine.end(Termination::Exit, end, env);
    let (away, back) = (Errand::Reassign(index, others), Errand::Reassign(index, all));
    env.errands.extend([(env.clock.now, away), (end.saturating_sub(100), back)]);
    true
}

/// Installs the other release on a machine, for its next start. No node goes back once the level may
/// have been raised.
fn upgrade_some(machines: &mut [Machine], env: &mut Environment) {
    let node = env.rng.usize(..machines.len());
    let may_go_back = machines.iter().any(|it| it.is_old && it.stays_old) && env.rng.u8(..8) == 0;
    if may_go_back {
        machines[node].stays_old = true;
    } else if machines.iter().all(|it| it.is_old || !it.stays_old) {
        machines.iter_mut().for_each(|machine| machine.stays_old &= env.rng.bool());
    }
}

/// Picks the node for a fault. Leaders are picked most, since most bugs involve them.
fn pick_node(machines: &[Machine], env: &mut Environment) -> usize {
    let (topic, index) = env.plan.any_partition(&mut env.rng);
    let chosen = match env.rng.u8(..8) {
        0..4 => env.checks.partition_of(topic, index).and_then(|state| state.leader),
        4 => machines.iter().find_map(|it| it.control()?.status().active_controller),
        _ => None,
    };
    chosen.map_or_else(|| env.rng.usize(..machines.len()), |node| node.0 as usize)
}

fn has_recovered(machine: &Machine, env: &Environment) -> bool {
    let id = NodeId(machine.incarnation.node as i32);
    let mut states = env.checks.newest.topics.values().flat_map(|topic| topic.iter());
    machine.control().is_some_and(|control| control.status().broker_epoch.is_some())
        && !machine.may_lose_writes()
        && states.all(|(_, state)| state.isr.contains(&id) || !state.replicas.contains(&id))
}
