//! One simulation: the cluster forms, faults are injected, and then the cluster must converge.

use std::path::PathBuf;

use penstock_core::Millis;
use penstock_core::metadata::FeatureLevel;
use penstock_storage::disk::{Disk, MemoryDisk};

use crate::actor::Actor;
use crate::check::liveness::Subject;
use crate::check::{CheckResult, Checker, Checks, files};
use crate::client::{self, Client};
use crate::environment::{Environment, Event, LATE_SENDER};
use crate::faults::Faults;
use crate::faults::ailments::Ailments;
use crate::node::{Machine, Termination};
use crate::plan::{BROKER_PORTS, Deletion, LOG_DIRS, Workload};
use crate::{convergence, logging};

const INSPECT_MS: Millis = 50;
/// The time for the cluster to form, and to converge once the last fault has ended.
const CONVERGENCE_TIMEOUT_MS: Millis = 30_000;
/// Far more steps than a simulation needs, so only a busy loop reaches the limit.
const MAX_STEPS: u64 = 2_000_000;

pub struct World {
    pub env: Environment,
    machines: Vec<Machine>,
    clients: Vec<Client>,
    /// `None` until the topics exist.
    faults: Option<Faults>,
    ailments: Ailments,
    /// A copy of the sole voter's disk from before any topic existed.
    metadata_backup: Option<MemoryDisk>,
}

impl World {
    pub fn new(seed: u64, workload: Workload) -> Self {
        let mut env = Environment::new(seed, workload);
        tracing::info!("seed {seed}: {:?}", env.plan);
        let machines = (0..env.plan.nodes).map(|node| Machine::new(node, &mut env)).collect();
        (0..env.plan.nodes).for_each(|node| env.clock.schedule(0, Event::Start(node)));
        env.clock.schedule(0, Event::Inspect);
        let (faults, ailments, metadata_backup) = Default::default();
        Self {
            clients: client::create_all(&mut env),
            env,
            machines,
            faults,
            ailments,
            metadata_backup,
        }
    }

    pub fn run(&mut self) -> CheckResult {
        for step in 0..MAX_STEPS {
            let event = self.env.clock.advance();
            let now = self.env.clock.now;
            let actor = match event {
                Event::Turn(actor) | Event::Disk(_, actor, _) => Some(actor),
                _ => None,
            };
            logging::set_context(now, actor);
            if self.handle(event)? {
                self.env.totals.add("steps", step);
                self.env.totals.add("simulated milliseconds", now);
                return self.check_files();
            }
        }
        Checker::Convergence.fails(format!("a busy loop, at {} ms", self.env.clock.now))
    }

    /// Logs the segments in each directory of each node.
    pub fn log_files(&self) {
        for Machine { incarnation, disk, .. } in &self.machines {
            let entries = |dir: PathBuf| {
                disk.list(&dir).unwrap_or_default().into_iter().map(move |it| dir.join(it))
            };
            for dir in LOG_DIRS.iter().map(PathBuf::from).flat_map(entries) {
                let describe = |path: PathBuf| {
                    let name =
                        path.file_name()?.to_str()?.strip_suffix(".log")?.parse::<i64>().ok()?;
                    Some((name, disk.on_device(&path)?.len()))
                };
                let segments: Vec<_> = entries(dir.clone()).filter_map(describe).collect();
                tracing::info!("node {} has {dir:?}, with segments {segments:?}", incarnation.node);
            }
        }
    }

    /// Handles one event. Returns true if the simulation is over.
    fn handle(&mut self, event: Event) -> CheckResult<bool> {
        let Self { env, machines, clients, faults, ailments, .. } = self;
        match event {
            Event::Turn(LATE_SENDER) => {}
            Event::Turn(Actor::Client(client)) => clients[client].turn(env)?,
            Event::Turn(thread) => machines[thread.host()].turn(thread, env)?,
            Event::Dial(socket, port) => {
                machines[usize::from(port % BROKER_PORTS)].dialled(socket, port, env);
            }
            Event::Packet(socket, packet) => env.arrive(socket, packet),
            Event::Envelope(incarnation, to, envelope) => {
                machines[incarnation.node].deliver(incarnation, to, envelope, env)
            }
            Event::Disk(incarnation, owner, work) => {
                machines[incarnation.node].work(incarnation, owner, work, env)?
            }
            Event::Start(node) => machines[node].start(env)?,
            Event::RepairDisk(node) => machines[node].repair_disk(),
            Event::Fault if env.plan.workload == Workload::Liveness => ailments.step(machines, env),
            Event::Fault => {
                faults.as_mut().expect("the faults have begun").inject_next(machines, env)
            }
            Event::LateRequest(request) => env.send_late(request),
            Event::HangUp(socket) => env.close(socket),
            Event::Inspect => return self.inspect(),
        }
        Ok(false)
    }

    fn check_files(&mut self) -> CheckResult {
        let Self { env, machines, .. } = self;
        machines.iter().try_for_each(|it| files::has_foreign_dirs(&it.disk, &env.plan))?;
        // At feature level 1 nothing confirms a gap before a log's last batch.
        let is_certain = !env.plan.allows_data_loss && !env.plan.has_old_nodes;
        let mut unharmed = machines.iter().filter(|it| is_certain && !it.was_harmed);
        unharmed.try_for_each(|it| files::has_no_kept_files(&it.disk, &env.plan))?;
        let mut unharmed = machines.iter().filter(|it| !it.was_harmed && !it.was_full);
        unharmed.try_for_each(|it| files::has_consistent_files(&it.disk, &env.plan))?;
        files::raft_log_notices_damage(&machines[0].disk)?;
        // If the backup has the topic after all, its logs must not shrink for other reasons.
        let is_static = !env.plan.compacts
            && !env.plan.is_tiered()
            && env.plan.deletion == Deletion::Never
            && env.rng.bool();
        match self.metadata_backup.take().filter(|_| is_static) {
            Some(backup) => self.restore_metadata(backup),
            None => Ok(()),
        }
    }

    /// Restarts the cluster on metadata that knows of no topic. The brokers may refuse to run, and
    /// must keep every partition.
    fn restore_metadata(&mut self, backup: MemoryDisk) -> CheckResult {
        const RUN_MS: Millis = 1000;
        let (now, Self { env, machines, .. }) = (self.env.clock.now, &mut *self);
        let size = |it: &Machine, env: &Environment| files::kept_bytes(&it.disk, &env.plan);
        let before: Vec<_> = machines.iter().map(|machine| size(machine, env)).collect();
        machines.iter_mut().for_each(|machine| machine.end(Termination::Exit, now + 1, env));
        (machines[0].disk, env.checks) = (backup, Checks::new(&env.plan));
        env.totals.add("restarts on old metadata", 1);
        while self.env.clock.now < now + RUN_MS {
            match self.env.clock.advance() {
                Event::Turn(Actor::Client(_)) => {}
                Event::Inspect => self.env.clock.schedule(now + RUN_MS, Event::Inspect),
                event => match self.handle(event) {
                    Err(failure) if failure.checker == Checker::Exit => break,
                    outcome => drop(outcome?),
                },
            }
        }
        match self.machines.iter().zip(before).all(|(it, before)| size(it, &self.env) >= before) {
            true => Ok(()),
            false => Checker::Files.fails("a start on old metadata has removed a partition"),
        }
    }

    fn inspect(&mut self) -> CheckResult<bool> {
        let Self { env, machines, clients, faults, metadata_backup, .. } = self;
        let now = env.clock.now;
        env.clock.schedule(now + INSPECT_MS, Event::Inspect);
        if env.plan.is_tiered() {
            env.trouble_bucket();
        }
        let are_faults_over = env.faults_are_over();
        env.source.state().step(&env.plan, are_faults_over, &mut env.rng);
        if env.plan.evicts {
            machines.iter_mut().for_each(|machine| machine.evict_idle(now));
        }
        for (node, machine) in machines.iter().enumerate() {
            if machine.control().is_some_and(|it| it.image().index == env.checks.newest.index) {
                env.checks.liveness.served(Subject::Metadata(node), now);
            }
        }
        env.checks.liveness.check(now)?;
        let newest = &env.checks.newest;
        if let Some(old) = machines.iter().find(|it| it.is_old && newest.level > FeatureLevel::V1) {
            let node = old.incarnation.node;
            return Checker::Files
                .fails(format!("the level was raised, which node {node} cannot read"));
        }
        if faults.is_none() {
            if env.plan.controllers() == 1 && newest.topics.is_empty() && !newest.brokers.is_empty()
            {
                *metadata_backup = Some(machines[0].disk.fork());
            }
            if env.plan.topics().iter().all(|name| newest.topic_named(name).is_some()) {
                *faults = Some(Faults::begin(env));
            } else if now > CONVERGENCE_TIMEOUT_MS {
                return Checker::Convergence.fails("a topic was never created");
            }
        }
        if env.checks.newest.level == FeatureLevel::V1
            && env.flips.is_empty()
            && env.rng.u8(..10) == 0
        {
            machines.iter().try_for_each(|it| files::is_at_level_1(&it.disk, &env.plan))?;
        }
        if !env.faults_are_over() {
            if env.plan.workload == Workload::Liveness && now > CONVERGENCE_TIMEOUT_MS {
                return Checker::Convergence.fails("the cluster has not recovered from an ailment");
            }
            return Ok(false);
        }
        env.flips.iter().for_each(|it| it.undo_if_deleted(&machines[it.node].disk, &env.checks));
        // The auditor reads a bucket through every replica, one tiny chunk at a time.
        let timeout_ms = CONVERGENCE_TIMEOUT_MS * if env.plan.is_tiered() { 3 } else { 1 };
        match convergence::converged_logs(machines, clients, env) {
            Ok((logs, starts)) => env.checks.finish(&logs, &starts, env.wall_ms()).map(|()| true),
            Err(_) if now < env.faults_end_at + timeout_ms => Ok(false),
            Err(obstacle) => {
                env.checks.left_open.take().map_or(Checker::Convergence.fails(obstacle), Err)
            }
        }
    }
}
