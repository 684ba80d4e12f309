//! One pinned thread of the generator, which owns some producers and consumers, their sockets and
//! its own measurements.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFlags, ppoll};
use penstock_client::Dialer;

use super::compressor::Compressor;
use super::connection::Connection;
use super::consumer::Consumer;
use super::meter::Meter;
use super::producer::Producer;
use super::routes::Routes;
use super::run_control::Counts;
use super::socket::Socket;
use super::{MS, Nanos, Shared};

/// The longest poll. New routes, timeouts and commands from the main thread do not wake a worker,
/// so they are noticed within this time.
const LONGEST_WAIT: Nanos = 10 * MS;

pub(super) struct Worker {
    pub producers: Vec<Producer>,
    pub consumers: Vec<Consumer>,
    pub meter: Meter,
    routes: Arc<Routes>,
}

/// What a producer or consumer needs for one step of its worker's loop.
pub(super) struct StepContext<'a> {
    pub now: Nanos,
    pub shared: &'a Shared,
    pub routes: &'a Routes,
    pub meter: &'a mut Meter,
    pub compressor: &'a mut Compressor,
    wake: Nanos,
}

impl StepContext<'_> {
    pub fn wake_by(&mut self, time: Nanos) {
        self.wake = self.wake.min(time);
    }
}

impl Worker {
    pub fn new(meter: Meter, routes: Arc<Routes>) -> Self {
        Self { producers: Vec::new(), consumers: Vec::new(), meter, routes }
    }

    fn update_routes(&mut self, routes: Arc<Routes>) {
        self.producers.iter_mut().for_each(|producer| producer.update_routes(&routes));
        self.consumers.iter_mut().for_each(|consumer| consumer.update_routes(&routes));
        self.routes = routes;
    }

    /// Blocks until every client is connected to its leaders.
    pub fn connect(&mut self, dialer: &Dialer) -> Result<()> {
        self.update_routes(self.routes.clone());
        let mut writing = self.producers.iter_mut().flat_map(|it| &mut it.connections);
        writing.try_for_each(|connection| connection.open(&self.routes, dialer))?;
        let mut reading = self.consumers.iter_mut().flat_map(|it| &mut it.connections);
        reading.try_for_each(|connection| connection.open(&self.routes, dialer))
    }

    pub fn run(mut self, index: usize, cpu: usize, shared: &Shared) -> Result<Self> {
        penstock_host::cpus::set_affinity(&[cpu])?;
        // The kernel may otherwise end each wait 50 µs late, which would count as latency.
        nix::sys::prctl::set_timerslack(1).context("cannot set the timer slack")?;
        let control = &shared.control;
        while !control.until_origin().is_zero() && !control.is_cancelled() {
            std::thread::sleep(control.until_origin().min(Duration::from_nanos(LONGEST_WAIT)));
        }
        // A payload pool of a given size must really be cycled through, which templates would not
        // do.
        let mut compressor =
            Compressor::new(shared.settings.codec, shared.settings.payload_pool.is_none());
        let mut producers_due = 0;
        while !control.is_cancelled() {
            if shared.router.version() != self.routes.version {
                self.update_routes(shared.router.routes());
            }
            self.meter.window.end = control.end();
            let now = control.now();
            self.meter.was_late(producers_due..now);
            let (routes, meter, compressor) = (&*self.routes, &mut self.meter, &mut compressor);
            let mut context =
                StepContext { now, shared, routes, meter, compressor, wake: now + LONGEST_WAIT };
            self.producers.iter_mut().try_for_each(|producer| producer.step(&mut context))?;
            producers_due =
                if self.producers.is_empty() { Nanos::MAX } else { context.wake.max(now) };
            self.consumers.iter_mut().try_for_each(|consumer| consumer.step(&mut context))?;
            let wake = context.wake;
            control.publish(index, self.counts());
            self.wait(wake, shared)?;
        }
        Ok(self)
    }

    fn counts(&self) -> Counts {
        let finished = self.producers.iter().filter(|producer| producer.is_finished()).count()
            + self.consumers.iter().filter(|consumer| consumer.is_finished()).count();
        Counts {
            generated: self.producers.iter().map(|producer| producer.accumulator.generated).sum(),
            acknowledged: self.meter.produced.total,
            consumed: self.meter.consumed.total,
            finished: finished as u64,
        }
    }

    fn sockets(&mut self) -> impl Iterator<Item = &mut Socket> {
        let writing = self.producers.iter_mut().flat_map(|it| &mut it.connections);
        let reading = self.consumers.iter_mut().flat_map(|it| &mut it.connections);
        writing.filter_map(Connection::socket_mut).chain(reading.filter_map(Connection::socket_mut))
    }

    /// Waits for the sockets until `wake`. `ppoll` is the only portable wait finer than a
    /// millisecond.
    fn wait(&mut self, wake: Nanos, shared: &Shared) -> Result<()> {
        let mut interests: Vec<_> = self.sockets().map(|socket| Socket::interest(socket)).collect();
        let before = shared.control.now();
        let timeout = Duration::from_nanos(wake.saturating_sub(before));
        match ppoll(&mut interests, Some(timeout.into()), None) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error).context("cannot wait for the sockets"),
        }
        let events = interests.iter().map(|it| it.revents().unwrap_or(PollFlags::all()));
        let events: Vec<_> = events.collect();
        self.sockets().zip(events).for_each(|(socket, events)| socket.set_events(events));
        // Time past the wake-up was spent waiting for a CPU, so it does not count as idle.
        self.meter.idled(before..shared.control.now().min(wake));
        Ok(())
    }
}
