//! Fault drills: numbered records are written to a local cluster during a fault, and the damage is
//! counted by reading the log back. The field names here are `--json` keys, and never change.

mod catalogue;
mod cluster;
mod disk_faults;
mod faults;
mod proxy;
mod quorum_faults;
mod scenario;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use crate::Tally;
use crate::results::{ErrorSeen, FORMAT_VERSION};
pub use catalogue::{DRILLS, Drill};
use cluster::DrillCluster;
use scenario::Scenario;

/// A drill's result. The counts are totals over all its scenarios.
#[derive(Debug, Default, Serialize)]
pub struct Outcome {
    pub format_version: u32,
    pub drill: &'static str,
    #[serde(flatten)]
    pub tally: Tally,
    pub longest_pause_ms: f64,
    pub errors: Vec<ErrorSeen>,
    pub acts: Vec<ScenarioResult>,
    pub recommended_settings: BTreeMap<&'static str, &'static str>,
    pub explanation: &'static str,
}

/// One scenario's result. Each scenario has its own topic, and its times count from its own start.
#[derive(Debug, Serialize)]
pub struct ScenarioResult {
    pub setup: String,
    #[serde(flatten)]
    pub tally: Tally,
    /// The longest time between two acknowledgements.
    pub longest_pause_ms: f64,
    pub errors: Vec<ErrorSeen>,
    pub timeline: Vec<Event>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Event {
    pub seconds: f64,
    pub kind: EventKind,
    pub text: String,
    /// The number of records acknowledged before the event.
    pub acknowledged: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum EventKind {
    Fault,
    Repair,
    Error,
    State,
}

/// A live report on a running drill.
pub enum Update<'a> {
    ScenarioStarted(&'a str),
    Event(&'a Event),
    ScenarioEnded(&'a ScenarioResult),
}

impl Drill {
    /// Runs the drill, with its data in a new directory under `dir`. Only the main thread may call
    /// this, because brokers die with the thread that started them.
    pub fn run(&self, dir: &Path, notify: &mut dyn FnMut(Update)) -> Result<Outcome> {
        let mut cluster = DrillCluster::start(dir, self.broker_settings, self.brokers_vote)?;
        let mut outcome = Outcome {
            format_version: FORMAT_VERSION,
            drill: self.name,
            recommended_settings: self.remedy.0.iter().copied().collect(),
            explanation: self.remedy.1,
            ..Outcome::default()
        };
        for setup in self.acts {
            let description = setup.describe();
            notify(Update::ScenarioStarted(&description));
            let mut notify_event = |event: &Event| notify(Update::Event(event));
            let mut scenario = Scenario::begin(&mut cluster, setup.settings(), &mut notify_event)?;
            setup.faults.iter().try_for_each(|fault| fault(&mut scenario))?;
            let result = scenario.end(description)?;
            notify(Update::ScenarioEnded(&result));
            outcome.tally += result.tally;
            outcome.longest_pause_ms = outcome.longest_pause_ms.max(result.longest_pause_ms);
            result.errors.iter().for_each(|error| error.add_to(&mut outcome.errors));
            outcome.acts.push(result);
        }
        Ok(outcome)
    }
}
