//! A node's machine: its disk, and the process that runs on it. This module takes the place of the
//! server's runtime.

mod control_thread;
mod hangs;
mod process;
mod shard_thread;

use std::sync::Arc;

use fastrand::Rng;
use penstock_broker::Control;
use penstock_config::NodeConfig;
use penstock_core::Millis;
use penstock_storage::data_dirs::{self, FormatOptions, InitialVoters};
use penstock_storage::disk::{Disk, MemoryDisk};

use crate::actor::{Actor, Incarnation};
use crate::check::files::{self, FOREIGN_DIR};
use crate::check::{CheckResult, Checker};
use crate::environment::{DiskWork, Envelope, Environment, Event, HOSTS, Packet, Socket};
pub use hangs::Scope;
use process::{Exit, Process};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Termination {
    /// The process exits. The page cache is kept, and the kernel closes the sockets.
    Exit,
    PowerCut,
    Wipe,
}

pub struct Machine {
    pub incarnation: Incarnation,
    pub disk: MemoryDisk,
    config: NodeConfig,
    process: Option<Process>,
    /// Whether the process is a release that reads only feature level 1.
    pub is_old: bool,
    /// Whether the next process will be such a release.
    pub stays_old: bool,
    next_eviction: Millis,
    /// Whether the disk has failed during this incarnation, which excuses a fatal exit.
    has_disk_failed: bool,
    /// Whether the disk has ever lost power, had a bit flipped, or been due to fail a sync.
    pub was_harmed: bool,
    /// Whether the disk has ever been due to refuse writes.
    pub was_full: bool,
    /// Whether a failed sync in this incarnation is the only harm so far.
    is_first_harm_a_sync: bool,
    sync_may_fail: bool,
    /// Set once the process has been asked to stop.
    restart_at: Option<Millis>,
}

fn formatted_disk(config: &NodeConfig) -> MemoryDisk {
    let disk = MemoryDisk::default();
    let options = FormatOptions {
        cluster_id: crate::plan::CLUSTER_ID.into(),
        ignore_formatted: false,
        initial_voters: InitialVoters::None,
        credentials: Vec::new(),
    };
    data_dirs::format(&disk, config, &options, &mut Rng::with_seed(0)).expect("the disk is empty");
    for dir in config.log_dirs.iter().map(|dir| dir.join(FOREIGN_DIR)) {
        disk.create_dir(&dir).and_then(|()| disk.sync_filesystem(&dir)).expect("a new disk works");
    }
    disk
}

impl Machine {
    pub fn new(node: usize, env: &mut Environment) -> Self {
        let config = env.plan.config(node);
        let stays_old = env.plan.has_old_nodes && (node == 0 || env.rng.u8(..4) == 0);
        Self {
            incarnation: Incarnation { node, number: 0 },
            disk: formatted_disk(&config),
            config,
            process: None,
            is_old: stays_old,
            stays_old,
            next_eviction: 0,
            has_disk_failed: false,
            was_harmed: false,
            was_full: false,
            is_first_harm_a_sync: false,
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

    pub fn start(&mut self, env: &mut Environment) -> CheckResult {
        tracing::info!("node {} starts", self.incarnation.node);
        self.repair_disk();
        let disk = Arc::new(self.disk.clone());
        self.is_old = self.stays_old;
        match Process::start(self.incarnation, self.config.clone(), disk, self.is_old, env) {
            Ok(process) => self.process = Some(process),
            Err(error) => return Checker::Exit.fails(format!("{:?}: {error}", self.incarnation)),
        }
        Ok(())
    }

    /// Sends SIGTERM. The node starts again at `restart_at`, or as soon after as it has stopped.
    pub fn stop(&mut self, restart_at: Millis, env: &mut Environment) {
        self.restart_at = Some(restart_at);
        self.deliver(
            self.incarnation,
            Actor::Control(self.incarnation.node),
            Envelope::Shutdown,
            env,
        );
    }

    /// Ends the process. A machine that is already down keeps its restart time, and only its disk
    /// is affected.
    pub fn end(&mut self, termination: Termination, restart_at: Millis, env: &mut Environment) {
        let node = self.incarnation.node;
        if self.process.take().is_some() {
            for socket in env.network.open_sockets(node) {
                match termination {
                    Termination::PowerCut => env.network.abandon(socket),
                    _ => env.close(socket),
                }
            }
            if termination == Termination::PowerCut {
                (0..HOSTS).for_each(|other| env.network.cut(other, node, restart_at));
            }
            Actor::threads_of(node).for_each(|thread| env.clock.forget(thread));
            env.clock.schedule(restart_at, Event::Start(node));
            self.incarnation.number += 1;
            (self.has_disk_failed, self.is_first_harm_a_sync, self.restart_at) =
                (false, false, None);
            // A flipped offset or epoch would look like a second writer's batch.
            if env.flips.iter().all(|flip| flip.node != node) {
                env.checks.record_logs(&self.disk);
            }
        }
        match termination {
            Termination::Exit => {}
            Termination::PowerCut => {
                self.was_harmed = true;
                self.disk.lose_power(&mut env.rng)
            }
            Termination::Wipe => self.disk = formatted_disk(&self.config),
        }
    }

    /// Makes a part of the storage hang until that time, or until the process ends.
    pub fn hang(&mut self, scope: Scope, until: Millis) {
        self.process.iter_mut().for_each(|process| process.shared.hangs.add(scope, until));
    }

    pub fn slow_down(&mut self, until: Millis) {
        self.process.iter_mut().for_each(|process| process.shared.hangs.slow_until = until);
    }

    pub fn fail_writes_after(&mut self, changes: u64) {
        self.disk.fail_after(Some(changes));
        (self.has_disk_failed, self.was_full) = (true, true);
    }

    pub fn fail_next_sync(&mut self) {
        self.disk.fail_next_sync(true);
        self.is_first_harm_a_sync |= !std::mem::replace(&mut self.was_harmed, true);
        (self.has_disk_failed, self.sync_may_fail) = (true, true);
    }

    /// Evicts the files that have been idle for longer than a node trusts its last check of them. A
    /// stalled disk evicts nothing, because a response that waits behind the stall has been
    /// verified already.
    pub fn evict_idle(&mut self, now: Millis) {
        const IDLE_MS: Millis = 200;
        let stalled_until = self.process.as_ref().map_or(0, |process| process.shared.hangs.end());
        if self.next_eviction.max(stalled_until + IDLE_MS) <= now {
            self.next_eviction = now + IDLE_MS;
            self.disk.evict_idle();
        }
    }

    pub fn repair_disk(&mut self) {
        self.disk.fail_next_sync(false);
        self.sync_may_fail = false;
        self.disk.fail_after(None);
        self.disk.set_cold(false);
    }

    pub fn dialled(&mut self, socket: Socket, port: u16, env: &mut Environment) {
        if !self.process.as_mut().is_some_and(|process| process.accept(socket, port, env)) {
            env.send(socket, Packet::Refused);
        }
    }

    pub fn deliver(
        &mut self,
        incarnation: Incarnation,
        to: Actor,
        envelope: Envelope,
        env: &mut Environment,
    ) {
        if let Some(process) = self.process.as_mut().filter(|_| incarnation == self.incarnation) {
            process.deliver(to, envelope);
            env.clock.wake(to, env.clock.now);
        }
    }

    pub fn work(
        &mut self,
        incarnation: Incarnation,
        owner: Actor,
        work: DiskWork,
        env: &mut Environment,
    ) -> CheckResult {
        let Some(process) = self.process.as_mut().filter(|_| incarnation == self.incarnation)
        else {
            return Ok(());
        };
        let until = process.shared.hangs.until(&work);
        if env.clock.now < until {
            let at = until + env.delay(env.plan.disk_ms);
            env.clock.schedule(at, Event::Disk(incarnation, owner, work));
            return Ok(());
        }
        match process.work(work) {
            Ok(envelope) => {
                let at = env.clock.now + env.delay(env.plan.mailbox_ms);
                env.clock.schedule(at, Event::Envelope(incarnation, owner, envelope));
                Ok(())
            }
            Err(exit) => self.exit(exit, env),
        }
    }

    pub fn turn(&mut self, thread: Actor, env: &mut Environment) -> CheckResult {
        let Some(process) = &mut self.process else { return Ok(()) };
        let outcome = process.turn(thread, env);
        if let Actor::Control(_) = thread {
            env.checks.image(process.control().image(), &mut env.totals)?;
        }
        outcome.or_else(|exit| self.exit(exit, env))
    }

    fn exit(&mut self, exit: Exit, env: &mut Environment) -> CheckResult {
        let outcome = match exit {
            Exit::Stopped => Ok(()),
            Exit::Fatal(reason) => Err(reason),
        };
        tracing::info!("node {} exits: {outcome:?}", self.incarnation.node);
        if let (Err(reason), false) = (outcome, self.has_disk_failed) {
            return Checker::Exit
                .fails(format!("node {} gave up: {reason}", self.incarnation.node));
        }
        if self.is_first_harm_a_sync && env.flips.is_empty() && !env.plan.allows_data_loss {
            files::has_what_was_checkpointed(&self.disk, &env.plan)?;
        }
        let soon = env.clock.now + env.rng.u64(1..200);
        self.end(Termination::Exit, self.restart_at.unwrap_or(0).max(soon), env);
        Ok(())
    }
}
