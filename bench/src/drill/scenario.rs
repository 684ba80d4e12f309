//! One scenario of a drill: a producer writes to one partition while faults are injected. Every
//! step waits for a condition and never for a time, so the result is the same on any machine.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use penstock_client::TopicPartition;
use penstock_core::NodeId;
use penstock_host::local_cluster::Signal;

use super::cluster::{BROKERS, DrillCluster};
use super::{Event, EventKind, ScenarioResult};
use crate::load::{Counts, Findings, Load, LoadSpec, MS, seconds};
use crate::results::rounded;
use crate::{Cores, Settings, topics};

/// How many records `await_writes` and `await_attempts` wait for.
const RECORDS_PER_STEP: u64 = 150;
const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Scenario<'a> {
    pub cluster: &'a mut DrillCluster,
    pub settings: Settings,
    partition: TopicPartition,
    /// The ids of the brokers that have a replica of the partition.
    replicas: BTreeSet<usize>,
    /// The ids of the brokers that are killed or frozen.
    absent: BTreeSet<usize>,
    load: Load,
    events: Vec<Event>,
    errors_logged: usize,
    notify: &'a mut dyn FnMut(&Event),
}

/// The partition's leader and ISR.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct State {
    pub leader: Option<usize>,
    pub isr: BTreeSet<usize>,
}

fn numbers(ids: &[NodeId]) -> BTreeSet<usize> {
    ids.iter().map(|id| id.0 as usize).collect()
}

impl<'a> Scenario<'a> {
    pub fn begin(
        cluster: &'a mut DrillCluster,
        settings: Settings,
        notify: &'a mut dyn FnMut(&Event),
    ) -> Result<Self> {
        let (mut client, topics) = (cluster.client()?, topics::names(1));
        topics::create(&mut client, &topics, &settings)?;
        let partition = TopicPartition::new(&topics[0], 0);
        let replicas = numbers(&client.topic(&topics[0])?.partition(0)?.replicas);
        let (cpus, interval) = (&Cores::split(Some(1))?.generator, 1000 * MS);
        let spec =
            LoadSpec { settings: &settings, topics: &topics, cpus, interval, start_at: None };
        let load = Load::start(&mut client, spec)?;
        let (absent, events) = Default::default();
        let mut scenario = Self {
            cluster,
            settings,
            partition,
            replicas,
            absent,
            load,
            events,
            errors_logged: 0,
            notify,
        };
        let leader = scenario.await_full_isr()?;
        scenario
            .log(EventKind::State, format!("node {leader} leads, and every replica is in sync"));
        scenario.await_writes()?;
        Ok(scenario)
    }

    fn push(&mut self, seconds: f64, kind: EventKind, text: String) {
        let acknowledged = self.load.control().counts().acknowledged;
        let event = Event { seconds: rounded(seconds), kind, text, acknowledged };
        (self.notify)(&event);
        self.events.push(event);
    }

    fn log_new_errors(&mut self) {
        for error in self.load.control().errors().split_off(self.errors_logged) {
            self.errors_logged += 1;
            let text = format!("the client first sees {}", error.name);
            self.push(error.first_seconds, EventKind::Error, text);
        }
    }

    pub fn log(&mut self, kind: EventKind, text: String) {
        let now = seconds(self.load.control().now());
        self.log_new_errors();
        let latest = self.events.last().map_or(0.0, |event| event.seconds);
        self.push(now.max(latest), kind, text);
    }

    pub fn until<T>(
        &mut self,
        what: &str,
        mut probe: impl FnMut(&Self, Counts) -> Option<T>,
    ) -> Result<T> {
        let started = Instant::now();
        loop {
            penstock_host::check_interrupt()?;
            let counts = self.load.poll()?;
            self.log_new_errors();
            if let Some((id, cause)) = self.cluster.nodes.next_exit()? {
                anyhow::bail!("node {id} has ended by itself: {cause}");
            }
            if let Some(found) = probe(self, counts) {
                return Ok(found);
            }
            let is_in_time = started.elapsed() < TIMEOUT;
            ensure!(is_in_time, "the drill has waited a minute in vain for {what}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// The record count one step from now. The published count may be stale, so this waits for the
    /// next value, which covers every record generated so far.
    fn end_of_next_step(&mut self) -> Result<u64> {
        let known = self.load.control().counts().generated;
        self.until("a record", |_, counts| {
            (counts.generated > known).then_some(counts.generated + RECORDS_PER_STEP)
        })
    }

    /// Waits until `RECORDS_PER_STEP` new records have been acknowledged.
    pub fn await_writes(&mut self) -> Result<()> {
        let goal = self.end_of_next_step()?;
        self.until("acknowledgements", |_, counts| (counts.acknowledged >= goal).then_some(()))
    }

    /// Waits until the producer has been given `RECORDS_PER_STEP` new records, acknowledged or not.
    pub fn await_attempts(&mut self) -> Result<()> {
        let goal = self.end_of_next_step()?;
        self.until("more records", |_, counts| (counts.generated >= goal).then_some(()))
    }

    /// Waits until the client has seen this error three more times.
    pub fn await_error(&mut self, name: &str) -> Result<()> {
        let count = |scenario: &Self| {
            let errors = scenario.load.control().errors();
            errors.iter().find(|error| error.name == name).map_or(0, |error| error.count)
        };
        let goal = count(self) + 3;
        self.until(name, |scenario, _| (count(scenario) >= goal).then_some(()))
    }

    /// Waits until all the running brokers agree on a leader and ISR that pass `test`.
    pub fn await_state(&mut self, what: &str, test: impl Fn(&State) -> bool) -> Result<State> {
        self.until(what, |scenario, _| {
            let mut views = (1..=BROKERS).filter(|id| !scenario.absent.contains(id)).map(|id| {
                let seen = scenario.cluster.view(id, &scenario.partition).ok()?;
                Some(State { leader: seen.leader.map(|id| id.0 as usize), isr: numbers(&seen.isr) })
            });
            let state = views.next()??;
            (test(&state) && views.all(|view| view.as_ref() == Some(&state))).then_some(state)
        })
    }

    /// Waits until the partition has a leader and every running replica is in sync. Returns the
    /// leader.
    pub fn await_full_isr(&mut self) -> Result<usize> {
        let running = &self.replicas - &self.absent;
        let is_full = |state: &State| state.leader.is_some() && state.isr == running;
        Ok(self.await_state("the replicas to be in sync", is_full)?.leader.expect("it was tested"))
    }

    /// The name of the partition's directory.
    pub fn dir_name(&self) -> String {
        format!("{}-{}", self.partition.topic, self.partition.index)
    }

    pub fn replicas_but(&self, id: usize) -> Vec<usize> {
        self.replicas.iter().copied().filter(|replica| *replica != id).collect()
    }

    pub fn freeze(&mut self, id: usize, role: &str) {
        self.cluster.nodes.processes.freeze(id);
        self.absent.insert(id);
        self.log(EventKind::Fault, format!("node {id}, {role}, hangs"));
    }

    pub fn thaw(&mut self, id: usize) {
        self.cluster.nodes.processes.signal(id, Signal::SIGCONT);
        self.absent.remove(&id);
        self.log(EventKind::Repair, format!("node {id} runs again"));
    }

    pub fn kill(&mut self, id: usize, role: &str) {
        self.log(EventKind::Fault, format!("node {id}, {role}, is killed"));
        self.cluster.nodes.processes.terminate(id, Signal::SIGKILL);
        self.absent.insert(id);
    }

    pub fn restart(&mut self, id: usize) -> Result<()> {
        self.cluster.nodes.start(&[id])?;
        self.absent.remove(&id);
        self.log(EventKind::Repair, format!("node {id} has restarted"));
        Ok(())
    }

    /// Stops the producer, reads the log back, and counts the damage.
    pub fn end(mut self, setup: String) -> Result<ScenarioResult> {
        self.load.control().end_by(self.load.control().now());
        self.until("the last acknowledgements", |scenario, counts| {
            scenario.load.has_written_all(counts).then_some(())
        })?;
        self.log(EventKind::State, "the producer stops, and the log is read back".into());
        let errors = self.load.control().errors();
        self.load.control().set_reading(true);
        self.until("the log to be read", |scenario, counts| {
            scenario.load.has_read_all(counts).then_some(())
        })?;
        let Findings { meters, tally, .. } = self.load.finish()?;
        let pauses = meters.iter().map(|meter| meter.longest_pause);
        let longest_pause_ms = rounded(seconds(pauses.max().unwrap_or(0)) * 1e3);
        Ok(ScenarioResult { setup, tally, longest_pause_ms, errors, timeline: self.events })
    }
}
