//! One producer writing to one partition while faults come and go. Every step waits for a
//! condition and never for a time, so an act ends the same way on any machine.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use penstock_client::TopicPartition;
use penstock_core::NodeId;
use penstock_host::local_cluster::Signal;

use super::stage::{BROKERS, Stage};
use super::{ActResult, Event, EventKind};
use crate::load::{Counts, Launch, Load, MS, seconds};
use crate::results::rounded;
use crate::{Cores, Settings, topics};

/// How many records make up a stretch of writing.
const STRETCH: u64 = 150;
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Act<'a> {
    pub stage: &'a mut Stage,
    pub settings: Settings,
    partition: TopicPartition,
    /// Those that hold the partition.
    replicas: BTreeSet<usize>,
    /// Killed or frozen.
    absent: BTreeSet<usize>,
    load: Load,
    events: Vec<Event>,
    errors_told: usize,
    tell: &'a mut dyn FnMut(&Event),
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

impl<'a> Act<'a> {
    pub fn begin(
        stage: &'a mut Stage,
        settings: Settings,
        tell: &'a mut dyn FnMut(&Event),
    ) -> Result<Self> {
        let (mut client, topics) = (stage.client()?, topics::names(1));
        topics::create(&mut client, &topics, &settings)?;
        let partition = TopicPartition::new(&topics[0], 0);
        let replicas = numbers(&client.topic(&topics[0])?.partition(0)?.replicas);
        let cpus = &Cores::split(Some(1))?.generator;
        let launch = Launch {
            settings: &settings,
            topics: &topics,
            cpus,
            interval: 1000 * MS,
            start_at: None,
        };
        let load = Load::start(&mut client, launch)?;
        let (absent, events) = Default::default();
        let mut act = Self {
            stage,
            settings,
            partition,
            replicas,
            absent,
            load,
            events,
            errors_told: 0,
            tell,
        };
        let leader = act.await_whole()?;
        act.log(EventKind::State, format!("node {leader} leads, and every copy is in sync"));
        act.await_writes()?;
        Ok(act)
    }

    fn push(&mut self, seconds: f64, kind: EventKind, text: String) {
        let acknowledged = self.load.board().counts().acknowledged;
        let event = Event { seconds: rounded(seconds), kind, text, acknowledged };
        (self.tell)(&event);
        self.events.push(event);
    }

    fn tell_errors(&mut self) {
        for error in self.load.board().errors().split_off(self.errors_told) {
            self.errors_told += 1;
            self.push(
                error.first_seconds,
                EventKind::Error,
                format!("the client first sees {}", error.name),
            );
        }
    }

    pub fn log(&mut self, kind: EventKind, text: String) {
        let now = seconds(self.load.board().now());
        self.tell_errors();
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
            let counts = self.load.poll()?;
            self.tell_errors();
            if let Some((id, cause)) = self.stage.cluster.next_exit()? {
                anyhow::bail!("node {id} has ended by itself: {cause}");
            }
            if let Some(found) = probe(self, counts) {
                return Ok(found);
            }
            ensure!(
                started.elapsed() < PATIENCE,
                "the drill has waited a minute in vain for {what}"
            );
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// The count on the board may be behind, but its next value covers all that was made until now.
    fn end_of_next_stretch(&mut self) -> Result<u64> {
        let known = self.load.board().counts().made;
        self.until("a record", |_, counts| (counts.made > known).then_some(counts.made + STRETCH))
    }

    /// Until a stretch of records that are yet to be made has been acknowledged.
    pub fn await_writes(&mut self) -> Result<()> {
        let goal = self.end_of_next_stretch()?;
        self.until("acknowledgements", |_, counts| (counts.acknowledged >= goal).then_some(()))
    }

    /// Until the producer has been handed another stretch, whatever becomes of it.
    pub fn await_attempts(&mut self) -> Result<()> {
        let goal = self.end_of_next_stretch()?;
        self.until("more records", |_, counts| (counts.made >= goal).then_some(()))
    }

    /// Until the client has met this error a few more times.
    pub fn await_error(&mut self, name: &str) -> Result<()> {
        let count = |act: &Self| {
            let errors = act.load.board().errors();
            errors.iter().find(|error| error.name == name).map_or(0, |error| error.count)
        };
        let goal = count(self) + 3;
        self.until(name, |act, _| (count(act) >= goal).then_some(()))
    }

    /// Until all the brokers that can answer agree on a state that passes the test.
    pub fn await_state(&mut self, what: &str, test: impl Fn(&State) -> bool) -> Result<State> {
        self.until(what, |act, _| {
            let mut views = (1..=BROKERS).filter(|id| !act.absent.contains(id)).map(|id| {
                let seen = act.stage.view(id, &act.partition).ok()?;
                Some(State { leader: seen.leader.map(|id| id.0 as usize), isr: numbers(&seen.isr) })
            });
            let state = views.next()??;
            (test(&state) && views.all(|view| view.as_ref() == Some(&state))).then_some(state)
        })
    }

    /// Until there is a leader, and every replica that runs is in sync. Returns the leader.
    pub fn await_whole(&mut self) -> Result<usize> {
        let running = &self.replicas - &self.absent;
        let is_whole = |state: &State| state.leader.is_some() && state.isr == running;
        Ok(self.await_state("the replicas to be in sync", is_whole)?.leader.expect("it was tested"))
    }

    pub fn replicas_but(&self, id: usize) -> Vec<usize> {
        self.replicas.iter().copied().filter(|replica| *replica != id).collect()
    }

    pub fn freeze(&mut self, id: usize, role: &str) {
        self.stage.cluster.processes.freeze(id);
        self.absent.insert(id);
        self.log(EventKind::Fault, format!("node {id}, {role}, hangs"));
    }

    pub fn thaw(&mut self, id: usize) {
        self.stage.cluster.processes.signal(id, Signal::SIGCONT);
        self.absent.remove(&id);
        self.log(EventKind::Repair, format!("node {id} runs again"));
    }

    pub fn kill(&mut self, id: usize, role: &str) {
        self.log(EventKind::Fault, format!("node {id}, {role}, is killed"));
        self.stage.cluster.processes.terminate(id, Signal::SIGKILL);
        self.absent.insert(id);
    }

    pub fn restart(&mut self, id: usize) -> Result<()> {
        self.stage.cluster.start(&[id])?;
        self.absent.remove(&id);
        self.log(EventKind::Repair, format!("node {id} has restarted"));
        Ok(())
    }

    /// Stops writing, and counts what the log holds.
    pub fn end(mut self, setup: &str) -> Result<ActResult> {
        self.load.board().end_by(self.load.board().now());
        self.until("the last acknowledgements", |act, counts| {
            act.load.has_written_all(counts).then_some(())
        })?;
        self.log(EventKind::State, "the producer stops, and the log is read back".into());
        let errors = self.load.board().errors();
        self.load.board().set_reading(true);
        self.until("the log to be read", |act, counts| {
            act.load.has_read_all(counts).then_some(())
        })?;
        let (meters, tally) = self.load.finish()?;
        let pauses = meters.iter().map(|meter| meter.longest_pause);
        let longest_pause_ms = rounded(seconds(pauses.max().unwrap_or(0)) * 1e3);
        Ok(ActResult {
            setup: setup.into(),
            tally,
            longest_pause_ms,
            errors,
            timeline: self.events,
        })
    }
}
