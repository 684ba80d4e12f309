//! One simulation: the cluster forms, faults are injected, and then the cluster must converge.

use penstock_core::Millis;

use crate::actor::Actor;
use crate::check::{CheckResult, Checker};
use crate::client::{self, Client};
use crate::environment::{Environment, Event, LATE_SENDER};
use crate::faults::Faults;
use crate::node::Machine;
use crate::plan::{BROKER_PORTS, Workload};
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
}

impl World {
    pub fn new(seed: u64, workload: Workload) -> Self {
        let mut env = Environment::new(seed, workload);
        tracing::info!("seed {seed}: {:?}", env.plan);
        let machines = (0..env.plan.nodes).map(|node| Machine::new(node, &env.plan)).collect();
        (0..env.plan.nodes).for_each(|node| env.clock.schedule(0, Event::Start(node)));
        env.clock.schedule(0, Event::Inspect);
        Self { clients: client::create_all(&mut env), env, machines, faults: None }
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
                return Ok(());
            }
        }
        Checker::Convergence.fails(format!("a busy loop, at {} ms", self.env.clock.now))
    }

    /// Handles one event. Returns true if the simulation is over.
    fn handle(&mut self, event: Event) -> CheckResult<bool> {
        let Self { env, machines, clients, faults } = self;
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
            Event::Fault => {
                faults.as_mut().expect("the faults have begun").inject_next(machines, env)
            }
            Event::LateRequest(request) => env.send_late(request),
            Event::HangUp(socket) => env.close(socket),
            Event::Inspect => return self.inspect(),
        }
        Ok(false)
    }

    fn inspect(&mut self) -> CheckResult<bool> {
        let Self { env, machines, clients, faults } = self;
        let now = env.clock.now;
        env.clock.schedule(now + INSPECT_MS, Event::Inspect);
        if env.plan.evicts {
            machines.iter_mut().for_each(|machine| machine.evict_idle(now));
        }
        if faults.is_none() {
            if env.checks.newest.topics.len() == env.plan.topics() {
                *faults = Some(Faults::begin(env));
            } else if now > CONVERGENCE_TIMEOUT_MS {
                return Checker::Convergence.fails("a topic was never created");
            }
        }
        if !env.faults_are_over() {
            return Ok(false);
        }
        match convergence::converged_logs(machines, clients, env) {
            Ok(logs) => env.checks.finish(&logs).map(|()| true),
            Err(_) if now < env.faults_end_at + CONVERGENCE_TIMEOUT_MS => Ok(false),
            Err(obstacle) => {
                env.checks.left_open.take().map_or(Checker::Convergence.fails(obstacle), Err)
            }
        }
    }
}
