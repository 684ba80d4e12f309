//! A node's machine: its disk, and the process that runs on it. This is to the simulator what the
//! broker's runtime is to a real host.

mod control_thread;
mod process;
mod shard_thread;

use std::sync::Arc;

use penstock_broker::{Control, Job, Message, Slot, ToControl};
use penstock_config::NodeConfig;
use penstock_core::Millis;
use penstock_core::metadata::RaftState;
use penstock_storage::disk::{Disk, MemoryDisk};
use penstock_storage::log::{Write, WriteError};

use crate::agenda::{Actor, Event, Run};
use crate::check::{Checker, Verdict};
use crate::network::{HOSTS, Packet, Socket};
use crate::plan::Plan;
use crate::stage::Stage;
use process::{Exit, Process};

/// What a thread finds in its mailbox.
pub enum Letter {
    Messages(Vec<Message>),
    Written(Slot, Write, Result<(), WriteError>),
    /// With its serial.
    Connection(Socket, u64),
    Reports(Vec<ToControl>),
    Persisted(u64),
    Shutdown,
}

/// What the ring and the helpers do. Each happens at an instant, and is reported later.
pub enum DiskWork {
    Write(Slot, Write),
    Job(Job),
    Persist(u64, RaftState),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The page cache is kept, and the kernel closes the sockets.
    Exit,
    PowerCut,
    Wipe,
}

pub struct Machine {
    pub run: Run,
    pub disk: MemoryDisk,
    config: NodeConfig,
    process: Option<Process>,
    stalled_until: Millis,
    next_eviction: Millis,
    /// Whether this run has had a reason to give up.
    has_disk_failed: bool,
    sync_may_fail: bool,
    /// Set once the process has been asked to stop.
    restart_at: Option<Millis>,
}

fn formatted_disk(config: &NodeConfig) -> MemoryDisk {
    let (disk, dir) = (MemoryDisk::default(), &config.log_dirs[0]);
    disk.create_dir(dir).and_then(|()| disk.sync_filesystem(dir)).expect("a new disk works");
    disk
}

impl Machine {
    pub fn new(node: usize, plan: &Plan) -> Self {
        let config = plan.config(node);
        Self {
            run: Run { node, number: 0 },
            disk: formatted_disk(&config),
            config,
            process: None,
            stalled_until: 0,
            next_eviction: 0,
            has_disk_failed: false,
            sync_may_fail: false,
            restart_at: None,
        }
    }

    /// `None` while the node is down.
    pub fn control(&self) -> Option<&Control> {
        self.process.as_ref().map(Process::control)
    }

    /// Whether a sync may yet fail, or has left bytes that the device lacks.
    pub fn may_lose_writes(&self) -> bool {
        self.sync_may_fail || self.disk.has_stale_cache()
    }

    pub fn is_stopping(&self) -> bool {
        self.restart_at.is_some()
    }

    pub fn start(&mut self, stage: &mut Stage) -> Verdict {
        tracing::info!("node {} starts", self.run.node);
        self.mend();
        let disk = Arc::new(self.disk.clone());
        match Process::start(self.run, self.config.clone(), disk, stage) {
            Ok(process) => self.process = Some(process),
            Err(error) => return Checker::Exit.fails(format!("{:?}: {error}", self.run)),
        }
        Ok(())
    }

    /// SIGTERM. It starts again at `restart_at`, or as soon after as it has stopped.
    pub fn stop(&mut self, restart_at: Millis, stage: &mut Stage) {
        self.restart_at = Some(restart_at);
        self.deliver(self.run, Actor::Control(self.run.node), Letter::Shutdown, stage);
    }

    /// A machine that is down already keeps its time to start, and only its disk suffers.
    pub fn end(&mut self, ending: Ending, restart_at: Millis, stage: &mut Stage) {
        let node = self.run.node;
        if self.process.take().is_some() {
            for socket in stage.network.open_sockets(node) {
                match ending {
                    Ending::PowerCut => stage.network.abandon(socket),
                    _ => stage.close(socket),
                }
            }
            if ending == Ending::PowerCut {
                (0..HOSTS).for_each(|other| stage.network.cut(other, node, restart_at));
            }
            Actor::threads_of(node).for_each(|thread| stage.agenda.forget(thread));
            stage.agenda.schedule(restart_at, Event::Start(node));
            self.run.number += 1;
            (self.stalled_until, self.has_disk_failed, self.restart_at) = (0, false, None);
            // A flipped offset or epoch would look like a second writer's batch.
            if stage.flips.iter().all(|flip| flip.node != node) {
                stage.checks.keep_for_later(&self.disk);
            }
        }
        match ending {
            Ending::Exit => {}
            Ending::PowerCut => self.disk.lose_power(&mut stage.rng),
            Ending::Wipe => self.disk = formatted_disk(&self.config),
        }
    }

    pub fn stall_disk(&mut self, until: Millis) {
        self.stalled_until = self.stalled_until.max(until);
    }

    pub fn fail_writes_after(&mut self, changes: u64) {
        self.disk.fail_after(Some(changes));
        self.has_disk_failed = true;
    }

    pub fn fail_next_sync(&mut self) {
        self.disk.fail_next_sync(true);
        (self.has_disk_failed, self.sync_may_fail) = (true, true);
    }

    /// Evicts the files that have lain idle for longer than a node trusts its last look at them.
    /// A stall spares them, because a response that waits behind it has been verified already.
    pub fn evict_idle(&mut self, now: Millis) {
        const IDLE_MS: Millis = 200;
        if self.next_eviction.max(self.stalled_until + IDLE_MS) <= now {
            self.next_eviction = now + IDLE_MS;
            self.disk.evict_idle();
        }
    }

    pub fn mend(&mut self) {
        self.disk.fail_next_sync(false);
        self.sync_may_fail = false;
        self.disk.fail_after(None);
        self.disk.set_cold(false);
    }

    pub fn dialled(&mut self, socket: Socket, port: u16, stage: &mut Stage) {
        if !self.process.as_mut().is_some_and(|process| process.accept(socket, port, stage)) {
            stage.send(socket, Packet::Refused);
        }
    }

    pub fn deliver(&mut self, run: Run, to: Actor, letter: Letter, stage: &mut Stage) {
        if let Some(process) = self.process.as_mut().filter(|_| run == self.run) {
            process.deliver(to, letter);
            stage.agenda.wake(to, stage.agenda.now);
        }
    }

    pub fn work(&mut self, run: Run, owner: Actor, work: DiskWork, stage: &mut Stage) -> Verdict {
        let Some(process) = self.process.as_mut().filter(|_| run == self.run) else {
            return Ok(());
        };
        if stage.agenda.now < self.stalled_until {
            let at = self.stalled_until + stage.delay(stage.plan.disk_ms);
            stage.agenda.schedule(at, Event::Disk(run, owner, work));
            return Ok(());
        }
        match process.work(work) {
            Ok(letter) => {
                let at = stage.agenda.now + stage.delay(stage.plan.mailbox_ms);
                stage.agenda.schedule(at, Event::Letter(run, owner, letter));
                Ok(())
            }
            Err(exit) => self.exit(exit, stage),
        }
    }

    pub fn turn(&mut self, thread: Actor, stage: &mut Stage) -> Verdict {
        let Some(process) = &mut self.process else { return Ok(()) };
        process.shared.stalled_until = self.stalled_until;
        let outcome = process.turn(thread, stage);
        if let Actor::Control(_) = thread {
            stage.checks.image(process.control().image(), &mut stage.totals)?;
        }
        outcome.or_else(|exit| self.exit(exit, stage))
    }

    fn exit(&mut self, exit: Exit, stage: &mut Stage) -> Verdict {
        let outcome = match exit {
            Exit::Stopped => Ok(()),
            Exit::Fatal(reason) => Err(reason),
        };
        tracing::info!("node {} exits: {outcome:?}", self.run.node);
        if let (Err(reason), false) = (outcome, self.has_disk_failed) {
            return Checker::Exit.fails(format!("node {} gave up: {reason}", self.run.node));
        }
        let soon = stage.agenda.now + stage.rng.u64(1..200);
        self.end(Ending::Exit, self.restart_at.unwrap_or(0).max(soon), stage);
        Ok(())
    }
}
