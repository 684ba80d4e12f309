//! Fault drills: numbered records are written through a fault on a local cluster, and the damage is
//! counted by reading the log back. These names are `--json`, and only ever gain fields.

mod act;
mod catalogue;
mod faults;
mod proxy;
mod stage;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use crate::Tally;
use crate::results::{ErrorSeen, FORMAT_VERSION};
use act::Act;
pub use catalogue::{DRILLS, Drill};
use stage::Stage;

/// The counts are those of all its acts.
#[derive(Debug, Serialize)]
pub struct Outcome {
    pub format_version: u32,
    pub drill: &'static str,
    #[serde(flatten)]
    pub tally: Tally,
    pub longest_pause_ms: f64,
    pub errors: Vec<ErrorSeen>,
    pub acts: Vec<ActResult>,
    pub recommended_settings: BTreeMap<&'static str, &'static str>,
    pub explanation: &'static str,
}

/// An act has a topic and a clock of its own.
#[derive(Debug, Serialize)]
pub struct ActResult {
    pub setup: String,
    #[serde(flatten)]
    pub tally: Tally,
    /// Between two acknowledgements.
    pub longest_pause_ms: f64,
    pub errors: Vec<ErrorSeen>,
    pub timeline: Vec<Event>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Event {
    pub seconds: f64,
    pub kind: EventKind,
    pub text: String,
    /// So far.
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

/// What happens, as it happens.
pub enum News<'a> {
    ActBegins(&'a str),
    Event(&'a Event),
    ActEnded(&'a ActResult),
}

impl Drill {
    /// Keeps its data in a new directory under `dir`. Only the main thread may call this: brokers
    /// die with the thread that started them.
    pub fn run(&self, dir: &Path, tell: &mut dyn FnMut(News)) -> Result<Outcome> {
        let mut stage = Stage::start(dir)?;
        let mut outcome = Outcome {
            format_version: FORMAT_VERSION,
            drill: self.name,
            tally: Tally::default(),
            longest_pause_ms: 0.0,
            errors: Vec::new(),
            acts: Vec::new(),
            recommended_settings: self.remedy.0.iter().copied().collect(),
            explanation: self.remedy.1,
        };
        for setup in self.acts {
            let description = setup.describe();
            tell(News::ActBegins(&description));
            let mut tell_event = |event: &Event| tell(News::Event(event));
            let mut act = Act::begin(&mut stage, setup.settings(), &mut tell_event)?;
            setup.faults.iter().try_for_each(|fault| fault(&mut act))?;
            let result = act.end(&description)?;
            tell(News::ActEnded(&result));
            outcome.tally += result.tally;
            outcome.longest_pause_ms = outcome.longest_pause_ms.max(result.longest_pause_ms);
            result.errors.iter().for_each(|error| error.add_to(&mut outcome.errors));
            outcome.acts.push(result);
        }
        Ok(outcome)
    }
}
