//! One pinned thread of the generator, which owns some producers and consumers, their sockets and
//! its own measurements.

use std::sync::Arc;
use std::time::{Duration, Instant};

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
const LEAVE_TIMEOUT: Duration = Duration::from_secs(10);

/// The sockets to wait for. Before and after the run, only the groups' members are served.
#[derive(Clone, Copy, PartialEq)]
enum Sockets {
    All,
    OfMembers,
}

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
        // A payload pool of a given size must really be cycled through, which templates would not
        // do.
        let mut compressor =
            Compressor::new(shared.settings.codec, shared.settings.payload_pool.is_none());
        while !control.until_origin().is_zero() && !control.is_cancelled() {
            let wake = self.step(shared, &mut compressor, |_, consumers, context| {
                consumers.iter_mut().try_for_each(|consumer| consumer.step_member(context))
            })?;
            control.publish(index, self.counts(shared));
            let until_origin = Nanos::try_from(control.until_origin().as_nanos());
            self.wait(wake.min(until_origin.unwrap_or(wake)), Sockets::OfMembers, shared)?;
        }
        let mut producers_due = 0;
        while !control.is_cancelled() {
            let wake = self.step(shared, &mut compressor, |producers, consumers, context| {
                let now = context.now;
                context.meter.was_late(producers_due..now);
                producers.iter_mut().try_for_each(|producer| producer.step(context))?;
                producers_due =
                    if producers.is_empty() { Nanos::MAX } else { context.wake.max(now) };
                consumers.iter_mut().try_for_each(|consumer| consumer.step(context))
            })?;
            control.publish(index, self.counts(shared));
            self.wait(wake, Sockets::All, shared)?;
        }
        // A member that cannot leave keeps its group from being deleted, which is reported then.
        let _ = self.leave_groups(shared, &mut compressor);
        Ok(self)
    }

    /// Runs one step of the clients, and returns when the next is due.
    fn step(
        &mut self,
        shared: &Shared,
        compressor: &mut Compressor,
        work: impl FnOnce(&mut [Producer], &mut [Consumer], &mut StepContext) -> Result<()>,
    ) -> Result<Nanos> {
        if shared.router.version() != self.routes.version {
            self.update_routes(shared.router.routes());
        }
        self.meter.window.end = shared.control.end();
        let (now, routes, meter) = (shared.control.now(), &*self.routes, &mut self.meter);
        let mut context =
            StepContext { now, shared, routes, meter, compressor, wake: now + LONGEST_WAIT };
        work(&mut self.producers, &mut self.consumers, &mut context)?;
        Ok(context.wake)
    }

    fn leave_groups(&mut self, shared: &Shared, compressor: &mut Compressor) -> Result<()> {
        let started = Instant::now();
        loop {
            let mut have_left = true;
            let wake = self.step(shared, compressor, |_, consumers, context| {
                for member in consumers.iter_mut().filter_map(|it| it.member.as_mut()) {
                    have_left &= member.leave(context)?;
                }
                Ok(())
            })?;
            if have_left || started.elapsed() > LEAVE_TIMEOUT {
                return Ok(());
            }
            self.wait(wake, Sockets::OfMembers, shared)?;
        }
    }

    fn counts(&self, shared: &Shared) -> Counts {
        let settled = self.consumers.iter().filter(|it| it.is_settled(&shared.settings));
        Counts {
            generated: self.producers.iter().map(|producer| producer.accumulator.generated).sum(),
            acknowledged: self.meter.produced.total,
            consumed: self.meter.consumed.total,
            finished_producers: self.producers.iter().filter(|it| it.is_finished()).count() as u64,
            settled_consumers: settled.count() as u64,
            ..Counts::default()
        }
    }

    fn sockets(&mut self, which: Sockets) -> impl Iterator<Item = &mut Socket> {
        let is_all = which == Sockets::All;
        let writing = self.producers.iter_mut().filter(move |_| is_all).flat_map(|producer| {
            let coordinator =
                producer.transactions.as_mut().and_then(|it| it.coordinator.socket_mut());
            producer.connections.iter_mut().filter_map(Connection::socket_mut).chain(coordinator)
        });
        let reading = self.consumers.iter_mut().flat_map(move |consumer| {
            let coordinator = consumer.member.as_mut().and_then(|it| it.coordinator.socket_mut());
            let connections = consumer.connections.iter_mut().filter(move |_| is_all);
            connections.filter_map(Connection::socket_mut).chain(coordinator)
        });
        writing.chain(reading)
    }

    /// Waits for the sockets until `wake`. `ppoll` is the only portable wait finer than a
    /// millisecond.
    fn wait(&mut self, wake: Nanos, which: Sockets, shared: &Shared) -> Result<()> {
        let mut interests: Vec<_> =
            self.sockets(which).map(|socket| Socket::interest(socket)).collect();
        let before = shared.control.now();
        let timeout = Duration::from_nanos(wake.saturating_sub(before));
        match ppoll(&mut interests, Some(timeout.into()), None) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error).context("cannot wait for the sockets"),
        }
        let events = interests.iter().map(|it| it.revents().unwrap_or(PollFlags::all()));
        let events: Vec<_> = events.collect();
        self.sockets(which).zip(events).for_each(|(socket, events)| socket.set_events(events));
        // Time past the wake-up was spent waiting for a CPU, so it does not count as idle.
        self.meter.idled(before..shared.control.now().min(wake));
        Ok(())
    }
}
