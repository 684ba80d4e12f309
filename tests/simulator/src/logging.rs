//! Prints the nodes' log lines with the simulated time, and counts the lines that report events
//! which no client sees.

use std::cell::Cell;
use std::fmt::{Debug, Write};
use std::sync::Once;

use penstock_core::Millis;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber};

use crate::Totals;
use crate::actor::Actor;

/// The modules that log only one kind of event, each with that event's name in the totals.
const COUNTED: [(&str, &str); 8] = [
    ("penstock_broker::context::hung_dirs", "directories hung or back"),
    ("penstock_broker::partition::cleanup", "log start offsets advanced"),
    ("penstock_broker::partition::scrub", "damage found or repaired"),
    ("penstock_broker::partition::storage", "logs taken offline or replicated again"),
    ("penstock_broker::partition::future", "moves between log directories begun or ended"),
    ("penstock_controller::controller::cordon", "cordons changed"),
    ("penstock_broker::partition::follower", "truncations"),
    ("penstock_controller::controller::unclean_recovery", "elections by comparing logs"),
];

thread_local! {
    static PRINTS: Cell<bool> = const { Cell::new(false) };
    static CONTEXT: Cell<(Millis, Option<Actor>)> = const { Cell::new((0, None)) };
    static COUNTS: [Cell<u64>; COUNTED.len()] = Default::default();
}

struct LogSubscriber;

pub fn begin(prints: bool) {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| _ = tracing::subscriber::set_global_default(LogSubscriber));
    PRINTS.set(prints);
    set_context(0, None);
}

pub fn set_context(now: Millis, actor: Option<Actor>) {
    CONTEXT.set((now, actor));
}

pub fn count_into(totals: &mut Totals) {
    COUNTS.with(|all| COUNTED.iter().zip(all).for_each(|(it, n)| totals.add(it.1, n.take())));
}

fn counted(metadata: &Metadata) -> Option<usize> {
    COUNTED.iter().position(|(module, _)| *module == metadata.target())
}

impl Subscriber for LogSubscriber {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        counted(metadata).map_or(Interest::sometimes(), |_| Interest::always())
    }

    fn enabled(&self, _: &Metadata) -> bool {
        PRINTS.get()
    }

    fn event(&self, event: &Event) {
        if let Some(position) = counted(event.metadata()) {
            COUNTS.with(|counts| counts[position].update(|count| count + 1));
        }
        if PRINTS.get() {
            let ((now, actor), mut text) = (CONTEXT.get(), String::new());
            event.record(&mut |_: &Field, value: &dyn Debug| _ = write!(text, " {value:?}"));
            let actor = actor.map(|actor| actor.to_string()).unwrap_or_default();
            println!("{now:>6} {actor:<15}{text}");
        }
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
