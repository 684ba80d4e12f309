//! One pinned thread: it owns some producers and consumers, their sockets and its measurements.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFlags, ppoll};
use penstock_client::Dialer;

use super::board::Counts;
use super::consumer::Consumer;
use super::link::Link;
use super::meter::Meter;
use super::packer::Packer;
use super::producer::Producer;
use super::routes::Routes;
use super::socket::Socket;
use super::{MS, Nanos, Shared};

/// New routes, time-outs and the conductor's orders ring no bell, and are seen within this.
const LONGEST_WAIT: Nanos = 10 * MS;

pub(super) struct Worker {
    pub producers: Vec<Producer>,
    pub consumers: Vec<Consumer>,
    pub meter: Meter,
    routes: Arc<Routes>,
}

/// What a client has at hand while it takes its step.
pub(super) struct Turn<'a> {
    pub now: Nanos,
    pub shared: &'a Shared,
    pub routes: &'a Routes,
    pub meter: &'a mut Meter,
    pub packer: &'a mut Packer,
    wake: Nanos,
}

impl Turn<'_> {
    pub fn wake_by(&mut self, time: Nanos) {
        self.wake = self.wake.min(time);
    }
}

impl Worker {
    pub fn new(meter: Meter, routes: Arc<Routes>) -> Self {
        Self { producers: Vec::new(), consumers: Vec::new(), meter, routes }
    }

    fn follow(&mut self, routes: Arc<Routes>) {
        self.producers.iter_mut().for_each(|producer| producer.follow(&routes));
        self.consumers.iter_mut().for_each(|consumer| consumer.follow(&routes));
        self.routes = routes;
    }

    /// Blocks until every client is connected to its leaders.
    pub fn connect(&mut self, dialer: &Dialer) -> Result<()> {
        fn open<T>(links: &mut [Link<T>], routes: &Routes, dialer: &Dialer) -> Result<()> {
            for link in links {
                penstock_host::check_interrupt()?;
                *link = Link::open(link.node(), routes, dialer)?;
            }
            Ok(())
        }
        self.follow(self.routes.clone());
        self.producers.iter_mut().try_for_each(|it| open(&mut it.links, &self.routes, dialer))?;
        self.consumers.iter_mut().try_for_each(|it| open(&mut it.links, &self.routes, dialer))
    }

    pub fn run(mut self, index: usize, cpu: usize, shared: &Shared) -> Result<Self> {
        penstock_host::cpus::set_affinity(&[cpu])?;
        // The kernel may otherwise end each wait 50 µs late, which would count as latency.
        nix::sys::prctl::set_timerslack(1).context("cannot set the timer slack")?;
        let board = &shared.board;
        while !board.until_origin().is_zero() && !board.is_cancelled() {
            std::thread::sleep(board.until_origin().min(Duration::from_nanos(LONGEST_WAIT)));
        }
        // A pool of a set size is cycled through as asked.
        let mut packer = Packer::new(shared.settings.codec, shared.settings.payload_pool.is_none());
        let mut producers_due = 0;
        while !board.is_cancelled() {
            if shared.router.version() != self.routes.version {
                self.follow(shared.router.routes());
            }
            self.meter.window.end = board.end();
            let now = board.now();
            self.meter.was_late(producers_due..now);
            let (routes, meter, packer) = (&*self.routes, &mut self.meter, &mut packer);
            let mut turn = Turn { now, shared, routes, meter, packer, wake: now + LONGEST_WAIT };
            self.producers.iter_mut().try_for_each(|producer| producer.step(&mut turn))?;
            producers_due = if self.producers.is_empty() { Nanos::MAX } else { turn.wake.max(now) };
            self.consumers.iter_mut().try_for_each(|consumer| consumer.step(&mut turn))?;
            let wake = turn.wake;
            board.publish(index, self.counts());
            self.wait(wake, shared)?;
        }
        Ok(self)
    }

    fn counts(&self) -> Counts {
        let finished = self.producers.iter().filter(|producer| producer.is_finished()).count()
            + self.consumers.iter().filter(|consumer| consumer.is_finished()).count();
        Counts {
            made: self.producers.iter().map(Producer::made).sum(),
            acknowledged: self.meter.produced.total,
            consumed: self.meter.consumed.total,
            finished: finished as u64,
        }
    }

    fn sockets(&mut self) -> impl Iterator<Item = &mut Socket> {
        let writing = self.producers.iter_mut().flat_map(|it| &mut it.links);
        let reading = self.consumers.iter_mut().flat_map(|it| &mut it.links);
        writing.filter_map(Link::socket_mut).chain(reading.filter_map(Link::socket_mut))
    }

    /// `ppoll` is the one portable wait that is finer than a millisecond.
    fn wait(&mut self, wake: Nanos, shared: &Shared) -> Result<()> {
        let mut interests: Vec<_> = self.sockets().map(|socket| Socket::interest(socket)).collect();
        let before = shared.board.now();
        let timeout = Duration::from_nanos(wake.saturating_sub(before));
        match ppoll(&mut interests, Some(timeout.into()), None) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error).context("cannot wait for the sockets"),
        }
        let events = interests.iter().map(|it| it.revents().unwrap_or(PollFlags::all()));
        let events: Vec<_> = events.collect();
        self.sockets().zip(events).for_each(|(socket, events)| socket.became(events));
        // Time past the wake-up is time without a core, and not time to spare.
        self.meter.idled(before..shared.board.now().min(wake));
        Ok(())
    }
}
