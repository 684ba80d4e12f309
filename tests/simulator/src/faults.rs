//! The storm. Every fault is given its end as it starts, so the time of calm is known.
//!
//! Only the loss of data is rationed. A broker is *wounded* from when its disk is wiped, or loses
//! power without `flush.messages=1`, until it is back in the ISR of all its partitions. Fewer
//! brokers than `min.insync.replicas` are wounded at once, unless the plan is reckless. A failed sync
//! wounds too, and all [flipped bits](crate::flips) together count as one wound. A voter is
//! wiped only while every voter is up and knows that the last one wiped has its vote back.

use penstock_core::metadata::RaftId;
use penstock_core::{Millis, NodeId};

use crate::agenda::{Actor, Event};
use crate::flips;
use crate::network::HOSTS;
use crate::node::{Ending, Machine};
use crate::plan::{MAX_NODES, pick};
use crate::stage::Stage;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Reset,
    CutOneWay,
    /// From the other nodes, in one direction or both. Clients still reach it.
    Isolate,
    PauseNode,
    PauseShard,
    StallDisk,
    FailWrites,
    FailSync,
    FlipBit,
    ColdCache,
    Stop,
    Kill,
    PowerCut,
    Wipe,
    /// Every broker goes down, and as many as may lose power.
    Blackout,
}

/// Each with its name in the totals, and its usual weight.
const FAULTS: [(Fault, &str, usize); 15] = [
    (Fault::Reset, "faults: connections reset", 2),
    (Fault::CutOneWay, "faults: one-way partitions", 3),
    (Fault::Isolate, "faults: nodes isolated", 4),
    (Fault::PauseNode, "faults: nodes paused", 2),
    (Fault::PauseShard, "faults: shards paused", 2),
    (Fault::StallDisk, "faults: disks stalled", 1),
    (Fault::FailWrites, "faults: failing writes", 2),
    (Fault::FailSync, "faults: failed syncs", 2),
    (Fault::FlipBit, "faults: bits flipped", 8),
    (Fault::ColdCache, "faults: cold page caches", 1),
    (Fault::Stop, "faults: clean restarts", 3),
    (Fault::Kill, "faults: kill -9", 4),
    (Fault::PowerCut, "faults: power cuts", 4),
    (Fault::Wipe, "faults: disks wiped", 2),
    (Fault::Blackout, "faults: blackouts", 1),
];

pub struct Faults {
    /// To draw from. Each seed leaves some kinds out, so that the others come thick enough to meet.
    bag: Vec<(Fault, &'static str)>,
    usual_gap_ms: Millis,
    until: Millis,
    last_end: Millis,
    wounded: Vec<usize>,
    wiped_voter: Option<RaftId>,
}

impl Faults {
    pub fn begin(stage: &mut Stage) -> Self {
        let mut bag = vec![(FAULTS[0].0, FAULTS[0].1)];
        for (fault, name, weight) in FAULTS {
            let weight = weight * pick(&mut stage.rng, &[0, 1, 1, 3]);
            bag.extend(std::iter::repeat_n((fault, name), weight));
        }
        let now = stage.agenda.now;
        stage.agenda.schedule(now + stage.rng.u64(..300), Event::Fault);
        let usual_gap_ms = pick(&mut stage.rng, &[300, 600]) * stage.plan.fault_spacing;
        let until = now + stage.plan.storm_ms;
        Self { bag, usual_gap_ms, until, last_end: until, wounded: Vec::new(), wiped_voter: None }
    }

    pub fn strike(&mut self, machines: &mut [Machine], stage: &mut Stage) {
        let now = stage.agenda.now;
        if now >= self.until {
            stage.calm_at = self.last_end.max(now);
            return tracing::info!("the last fault ends at {}", stage.calm_at);
        }
        self.wounded.retain(|node| !has_healed(&machines[*node], stage));
        let mut flips = std::mem::take(&mut stage.flips);
        flips.retain(|it| {
            it.is_on(&machines[it.node].disk) || !has_healed(&machines[it.node], stage)
        });
        stage.flips = flips;
        let ((fault, name), node) = (pick(&mut stage.rng, &self.bag), victim(machines, stage));
        let longest_ms = pick(&mut stage.rng, &[60, 400, 1500, 1500]);
        let end = now + stage.rng.u64(1..longest_ms);
        if self.inflict(fault, node, end, machines, stage) {
            tracing::info!("FAULT {fault:?} on node {node} until {end}");
            stage.totals.add(name, 1);
            self.last_end = self.last_end.max(end);
        }
        let gap_ms = pick(&mut stage.rng, &[30, self.usual_gap_ms, self.usual_gap_ms]);
        stage.agenda.schedule(now + stage.rng.u64(..gap_ms), Event::Fault);
    }

    /// False if the fault is not possible now.
    fn inflict(
        &mut self,
        fault: Fault,
        node: usize,
        end: Millis,
        machines: &mut [Machine],
        stage: &mut Stage,
    ) -> bool {
        let now = stage.agenda.now;
        match fault {
            Fault::PowerCut if self.may_cut_power(node, stage) => {
                machines[node].end(Ending::PowerCut, end, stage);
            }
            Fault::Wipe if self.may_wipe(node, machines, stage) => {
                machines[node].end(Ending::Wipe, end, stage);
            }
            Fault::FailSync
                if machines[node].control().is_some() && self.may_cut_power(node, stage) =>
            {
                machines[node].fail_next_sync();
                stage.agenda.schedule(end, Event::Mend(node));
            }
            Fault::FlipBit
                if !stage.plan.is_reckless && self.wounded.len() + 1 < stage.plan.min_isr =>
            {
                let mut flips = std::mem::take(&mut stage.flips);
                let before = flips.len();
                for _ in 0..pick(&mut stage.rng, &[1, 3, 6]) {
                    flips.extend(flips::flip(machines, &flips, stage));
                }
                stage.flips = flips;
                return stage.flips.len() > before;
            }
            Fault::PowerCut | Fault::Wipe | Fault::FailSync | Fault::FlipBit => return false,
            Fault::Blackout => {
                let mut brokers: Vec<_> = stage.plan.brokers.clone().collect();
                stage.rng.shuffle(&mut brokers);
                for node in brokers {
                    let is_cut = self.may_cut_power(node, stage);
                    let ending = if is_cut { Ending::PowerCut } else { Ending::Exit };
                    machines[node].end(ending, stage.rng.u64(now..=end), stage);
                }
            }
            Fault::CutOneWay => {
                let other = (node + stage.rng.usize(1..HOSTS)) % HOSTS;
                let other = if other < MAX_NODES { other % stage.plan.nodes } else { other };
                let (from, to) = pick(&mut stage.rng, &[(node, other), (other, node)]);
                stage.network.cut(from, to, end);
            }
            Fault::Isolate => {
                let (out, back) = pick(&mut stage.rng, &[(end, end), (end, 0), (0, end)]);
                for other in (0..stage.plan.nodes).filter(|other| *other != node) {
                    stage.network.cut(node, other, out);
                    stage.network.cut(other, node, back);
                }
            }
            _ if machines[node].control().is_none() => return false,
            _ => afflict_process(fault, &mut machines[node], end, stage),
        }
        true
    }

    /// Takes the node as wounded, if one more may be.
    fn wound(&mut self, node: usize, stage: &Stage) -> bool {
        let plan = &stage.plan;
        if plan.is_reckless || !plan.brokers.contains(&node) || self.wounded.contains(&node) {
            return true;
        }
        let has_room = self.wounded.len() + usize::from(!stage.flips.is_empty()) + 1 < plan.min_isr;
        self.wounded.extend(has_room.then_some(node));
        has_room
    }

    fn may_cut_power(&mut self, node: usize, stage: &Stage) -> bool {
        stage.plan.flushes_every_write || self.wound(node, stage)
    }

    fn may_wipe(&mut self, node: usize, machines: &[Machine], stage: &Stage) -> bool {
        let (voters, quorum) = (stage.plan.voters, &stage.checks.newest.quorum);
        if node >= voters {
            return self.wound(node, stage);
        }
        let agrees = |it: &Machine| it.control().is_some_and(|it| it.image().quorum == *quorum);
        let is_whole = voters > 1
            && quorum.len() == voters
            && quorum.iter().all(|it| it.votes && Some(it.raft_id) != self.wiped_voter)
            && machines[..voters].iter().all(agrees);
        let may = is_whole && self.wound(node, stage);
        if may {
            let mut ids = quorum.iter().map(|member| member.raft_id);
            self.wiped_voter = ids.find(|id| id.node() == NodeId(node as i32));
        }
        may
    }
}

fn afflict_process(fault: Fault, machine: &mut Machine, end: Millis, stage: &mut Stage) {
    let node = machine.run.node;
    match fault {
        Fault::Reset => {
            let odds = pick(&mut stage.rng, &[1, 3]);
            for socket in stage.network.open_sockets(node) {
                if stage.rng.u8(..odds) == 0 {
                    stage.reset(socket);
                }
            }
        }
        Fault::PauseNode => {
            Actor::threads_of(node).for_each(|thread| stage.agenda.pause(thread, end));
            machine.stall_disk(end);
        }
        Fault::PauseShard => stage.agenda.pause(Actor::Shard(node, stage.rng.usize(..2)), end),
        Fault::StallDisk => machine.stall_disk(end),
        Fault::FailWrites => {
            machine.fail_writes_after(stage.rng.u64(..12));
            stage.agenda.schedule(end, Event::Mend(node));
        }
        Fault::ColdCache => {
            machine.disk.set_cold(true);
            stage.agenda.schedule(end, Event::Mend(node));
        }
        Fault::Stop => machine.stop(end, stage),
        Fault::Kill => machine.end(Ending::Exit, end, stage),
        _ => unreachable!("the others need no process"),
    }
}

/// Leaders are hit most, since that is where things go wrong.
fn victim(machines: &[Machine], stage: &mut Stage) -> usize {
    let (topic, index) = stage.plan.any_partition(&mut stage.rng);
    let chosen = match stage.rng.u8(..8) {
        0..4 => stage.checks.partition_of(topic, index).and_then(|state| state.leader),
        4 => machines.iter().find_map(|it| it.control()?.status().active_controller),
        _ => None,
    };
    chosen.map_or_else(|| stage.rng.usize(..machines.len()), |node| node.0 as usize)
}

fn has_healed(machine: &Machine, stage: &Stage) -> bool {
    let id = NodeId(machine.run.node as i32);
    let mut states = stage.checks.newest.topics.values().flat_map(|topic| topic.iter());
    machine.control().is_some_and(|control| control.status().broker_epoch.is_some())
        && !machine.may_lose_writes()
        && states.all(|(_, state)| state.isr.contains(&id) || !state.replicas.contains(&id))
}
