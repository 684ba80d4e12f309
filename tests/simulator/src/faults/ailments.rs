//! The liveness workload's faults. One part at a time is sick for a long time, and each ailment says
//! which partitions it may interrupt.

use penstock_core::metadata::Partition;
use penstock_core::{Millis, NodeId};

use crate::actor::Actor;
use crate::check::liveness::{Expectation, Subject};
use crate::check::logs;
use crate::environment::{Environment, Errand, Event};
use crate::node::{Machine, Scope, Termination};
use crate::plan::{LOG_DIRS, OFFSETS, TOPIC, pick};

const AILMENTS_PER_SEED: u32 = 2;
const DURATION_MS: Millis = 2300;
/// How long the cluster must have been whole before an ailment begins.
const REST_MS: Millis = 500;
const POLL_MS: Millis = 50;

#[derive(Clone, Copy, Debug)]
enum Ailment {
    HungDir,
    /// One partition's files hang on its leader, and a new replica tries to catch up from them.
    StuckPartition,
    Pause,
    Isolation,
    Kill,
    /// A partition is emptied and moved to a new leader while its producer is idle.
    IdleMove,
}

const AILMENTS: [(Ailment, &str); 8] = [
    (Ailment::HungDir, "ailments: hung directories"),
    (Ailment::HungDir, "ailments: hung directories"),
    (Ailment::HungDir, "ailments: hung directories"),
    (Ailment::StuckPartition, "ailments: stuck partitions"),
    (Ailment::Pause, "ailments: paused nodes"),
    (Ailment::Isolation, "ailments: isolated nodes"),
    (Ailment::Kill, "ailments: killed nodes"),
    (Ailment::IdleMove, "ailments: moves under an idle producer"),
];

#[derive(Default)]
pub struct Ailments {
    begun: u32,
    /// When the cluster was last seen not to be whole.
    unsettled_at: Millis,
}

impl Ailments {
    /// Ends the present ailment, and begins the next once the cluster has recovered.
    pub fn step(&mut self, machines: &mut [Machine], env: &mut Environment) {
        let now = env.clock.now;
        let was_sick = env.checks.liveness.relax();
        env.shunned = None;
        if self.begun == AILMENTS_PER_SEED {
            env.faults_end_at = now;
            return;
        }
        let is_whole = |it: &Partition| it.isr.len() == it.replicas.len() && !it.is_reassigning();
        let image = &env.checks.newest;
        let is_settled = env.plan.brokers.clone().all(|node| image.is_active(NodeId(node as i32)))
            && image.topics.values().flat_map(|topic| topic.iter()).all(|(_, it)| is_whole(it));
        if was_sick || !is_settled || self.unsettled_at == 0 {
            self.unsettled_at = now;
        }
        if now < self.unsettled_at + REST_MS || !env.checks.liveness.is_everything_served(now) {
            return env.clock.schedule(now + POLL_MS, Event::Fault);
        }
        let (ailment, name) = pick(&mut env.rng, &AILMENTS);
        env.totals.add(name, 1);
        begin(ailment, machines, env);
        self.begun += 1;
        env.clock.schedule(now + DURATION_MS, Event::Fault);
    }
}

fn begin(ailment: Ailment, machines: &mut [Machine], env: &mut Environment) {
    let (now, index) = (env.clock.now, env.rng.usize(..env.plan.partitions));
    let (end, state) = (now + DURATION_MS, env.checks.partition(index).expect("it exists").clone());
    let leader = state.leader.expect("the cluster is whole").0 as usize;
    let replicas = state.replicas.iter().map(|id| id.0 as usize);
    let spare = env.plan.brokers.clone().find(|node| !replicas.clone().any(|it| it == *node));
    let followers = replicas.filter(|node| *node != leader);
    let moved: Vec<_> = spare.into_iter().chain(followers).collect();
    let controller = machines[leader].control().and_then(|it| it.status().active_controller);
    let (mut node, mut dir) = (env.rng.usize(env.plan.brokers.clone()), None);
    match ailment {
        Ailment::HungDir => {
            let index = env.rng.usize(..env.plan.log_dirs);
            machines[node].hang(Scope::Dir(index), end);
            env.checks.liveness.expect(Subject::Metadata(node), Expectation::Recovers, now);
            // With one directory, a write within the turn may block a whole shard.
            (dir, env.shunned) = (Some(LOG_DIRS[index]), (env.plan.log_dirs == 1).then_some(node));
        }
        Ailment::StuckPartition => {
            node = leader;
            machines[node].hang(Scope::Partition(env.checks.partition_id(index)), end);
            machines[node].disk.set_cold(true);
            env.clock.schedule(end, Event::RepairDisk(node));
            let target = [leader, moved[0], moved[1]];
            env.errands.push_back((now, Errand::Reassign(index, target.into())));
        }
        Ailment::Pause => {
            Actor::threads_of(node).for_each(|thread| env.clock.pause(thread, end));
            machines[node].hang(Scope::Everything, end);
            env.shunned = Some(node);
        }
        Ailment::Isolation => {
            for other in (0..env.plan.nodes).filter(|other| *other != node) {
                env.network.cut(node, other, end);
                env.network.cut(other, node, end);
            }
            env.shunned = Some(node);
        }
        Ailment::Kill => {
            machines[node].end(Termination::Exit, end, env);
            env.shunned = Some(node);
        }
        Ailment::IdleMove => {
            env.errands.extend([
                (now + 100, Errand::Empty(index)),
                (now + 250, Errand::Reassign(index, moved)),
            ]);
            env.checks.liveness.idle = Some((index, now + 550));
        }
    }
    tracing::info!("AILMENT {ailment:?} on node {node}, {dir:?}, partition {index}, until {end}");
    let is_on_sick_part = |topic, index| {
        let found = logs::dir(&machines[node].disk, topic, index);
        found.is_some_and(|path| dir.is_none_or(|dir| path.starts_with(dir)))
    };
    let is_moving = matches!(ailment, Ailment::StuckPartition | Ailment::IdleMove);
    for other in 0..env.plan.partitions {
        let is_affected = if is_moving { other == index } else { is_on_sick_part(TOPIC, other) };
        let expectation =
            if is_affected { Expectation::Recovers } else { Expectation::Undisturbed };
        env.checks.liveness.expect(Subject::Partition(other), expectation, now);
    }
    let coordinator = env.checks.partition_of(OFFSETS.0, 0).and_then(|state| state.leader);
    // A coordinator that hears from neither the controller nor a follower may be the one that is cut
    // off, so it pauses if the election of a controller takes a second round.
    let is_affected = !is_moving
        && [coordinator, controller].contains(&Some(NodeId(node as i32)))
        && is_on_sick_part(OFFSETS.0, 0);
    let expectation = if is_affected { Expectation::Recovers } else { Expectation::Undisturbed };
    env.checks.liveness.expect(Subject::QuietGroup, expectation, now);
}
