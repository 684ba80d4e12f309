//! One run: the cluster forms, a storm of faults passes, and then it must converge.

use penstock_core::Millis;

use crate::agenda::{Actor, Event};
use crate::check::{Checker, Verdict, convergence};
use crate::client::{self, Client};
use crate::echo::NOBODY;
use crate::faults::Faults;
use crate::journal;
use crate::node::Machine;
use crate::plan::{BROKER_PORTS, Workload};
use crate::stage::Stage;

const INSPECT_MS: Millis = 50;
/// For the cluster to form, and to converge once the last fault has ended.
const PATIENCE_MS: Millis = 30_000;
/// Far more than a run needs, so only a busy loop gets there.
const MAX_STEPS: u64 = 2_000_000;

pub struct World {
    pub stage: Stage,
    machines: Vec<Machine>,
    clients: Vec<Client>,
    /// From when the topics exist.
    faults: Option<Faults>,
}

impl World {
    pub fn new(seed: u64, workload: Workload) -> Self {
        let mut stage = Stage::new(seed, workload);
        tracing::info!("seed {seed}: {:?}", stage.plan);
        let machines = (0..stage.plan.nodes).map(|node| Machine::new(node, &stage.plan)).collect();
        (0..stage.plan.nodes).for_each(|node| stage.agenda.schedule(0, Event::Start(node)));
        stage.agenda.schedule(0, Event::Inspect);
        Self { clients: client::cast(&mut stage), stage, machines, faults: None }
    }

    pub fn run(&mut self) -> Verdict {
        for step in 0..MAX_STEPS {
            let event = self.stage.agenda.advance();
            let now = self.stage.agenda.now;
            let speaker = match event {
                Event::Turn(actor) | Event::Disk(_, actor, _) => Some(actor),
                _ => None,
            };
            journal::set_speaker(now, speaker);
            if self.happen(event)? {
                self.stage.totals.add("steps", step);
                self.stage.totals.add("simulated milliseconds", now);
                return Ok(());
            }
        }
        Checker::Convergence.fails(format!("a busy loop, at {} ms", self.stage.agenda.now))
    }

    /// Tells whether the run is over.
    fn happen(&mut self, event: Event) -> Verdict<bool> {
        let Self { stage, machines, clients, faults } = self;
        match event {
            Event::Turn(NOBODY) => {}
            Event::Turn(Actor::Client(client)) => clients[client].turn(stage)?,
            Event::Turn(thread) => machines[thread.host()].turn(thread, stage)?,
            Event::Dial(socket, port) => {
                machines[usize::from(port % BROKER_PORTS)].dialled(socket, port, stage);
            }
            Event::Packet(socket, packet) => stage.arrive(socket, packet),
            Event::Letter(run, to, letter) => machines[run.node].deliver(run, to, letter, stage),
            Event::Disk(run, owner, work) => machines[run.node].work(run, owner, work, stage)?,
            Event::Start(node) => machines[node].start(stage)?,
            Event::Mend(node) => machines[node].mend(),
            Event::Fault => faults.as_mut().expect("the storm has begun").strike(machines, stage),
            Event::Echo(echo) => stage.echo(echo),
            Event::HangUp(socket) => stage.close(socket),
            Event::Inspect => return self.inspect(),
        }
        Ok(false)
    }

    fn inspect(&mut self) -> Verdict<bool> {
        let Self { stage, machines, clients, faults } = self;
        let now = stage.agenda.now;
        stage.agenda.schedule(now + INSPECT_MS, Event::Inspect);
        if stage.plan.evicts {
            machines.iter_mut().for_each(|machine| machine.evict_idle(now));
        }
        if faults.is_none() {
            if stage.checks.newest.topics.len() == stage.plan.topics() {
                *faults = Some(Faults::begin(stage));
            } else if now > PATIENCE_MS {
                return Checker::Convergence.fails("a topic was never created");
            }
        }
        if !stage.is_calm() {
            return Ok(false);
        }
        match convergence::settled_logs(machines, clients, stage) {
            Ok(logs) => stage.checks.finish(&logs).map(|()| true),
            Err(_) if now < stage.calm_at + PATIENCE_MS => Ok(false),
            Err(obstacle) => {
                stage.checks.left_open.take().map_or(Checker::Convergence.fails(obstacle), Err)
            }
        }
    }
}
