//! One run of a node: its threads, its listeners, and the mailboxes between the threads.

use std::sync::Arc;

use penstock_broker::{Capacity, Control, Node, Shard};
use penstock_config::NodeConfig;
use penstock_core::{Millis, Now};
use penstock_storage::StorageError;
use penstock_storage::disk::SharedDisk;
use penstock_storage::raft_log::RaftLog;

use super::control_thread::ControlThread;
use super::shard_thread::ShardThread;
use super::{DiskWork, Letter};
use crate::agenda::{Actor, Event, Run, THREADS};
use crate::network::Socket;
use crate::plan::{CONTROLLER_PORTS, pick};
use crate::stage::Stage;

/// What the steady clock reads as a process starts, as in the real runtime.
const HEAD_START_MS: Millis = 3_600_000;

pub enum Exit {
    Stopped,
    Fatal(String),
}

pub struct Process {
    node: Arc<Node>,
    pub shared: Shared,
    control: ControlThread,
    shards: Vec<ShardThread>,
    raft_log: Option<RaftLog>,
}

/// What all of its threads can reach.
pub struct Shared {
    pub run: Run,
    pub is_listening: bool,
    /// The disk completes nothing before this time.
    pub stalled_until: Millis,
    /// Connections that wait for the node to be ready, each with the shard that will take it.
    backlog: Option<Vec<(Actor, Letter)>>,
    started: Millis,
    /// By sender, then by receiver.
    last_letter: [[Millis; THREADS]; THREADS],
}

impl Shared {
    pub fn now(&self, stage: &Stage) -> Now {
        Now { steady_ms: HEAD_START_MS + stage.agenda.now - self.started, wall_ms: stage.wall_ms() }
    }

    pub fn wake(&self, thread: Actor, steady_ms: Millis, stage: &mut Stage) {
        stage.agenda.wake(thread, steady_ms.saturating_sub(HEAD_START_MS) + self.started);
    }

    /// Letters keep their order only from one sender to one mailbox.
    pub fn post(&mut self, from: Actor, to: Actor, letter: Letter, stage: &mut Stage) {
        let last = &mut self.last_letter[from.index() % THREADS][to.index() % THREADS];
        *last = (stage.agenda.now + stage.delay(stage.plan.mailbox_ms)).max(*last);
        stage.agenda.schedule(*last, Event::Letter(self.run, to, letter));
    }

    pub fn submit(&self, owner: Actor, work: DiskWork, stage: &mut Stage) {
        let at = stage.agenda.now + stage.delay(stage.plan.disk_ms);
        stage.agenda.schedule(at, Event::Disk(self.run, owner, work));
    }

    pub fn become_ready(&mut self, stage: &mut Stage) {
        for (shard, letter) in self.backlog.take().unwrap_or_default() {
            self.post(Actor::Control(self.run.node), shard, letter, stage);
        }
    }
}

impl Process {
    /// The number of shards is drawn anew for each run.
    pub fn start(
        run: Run,
        config: NodeConfig,
        disk: SharedDisk,
        stage: &mut Stage,
    ) -> Result<Self, StorageError> {
        let shared = Shared {
            run,
            is_listening: true,
            stalled_until: 0,
            backlog: Some(Vec::new()),
            started: stage.agenda.now,
            last_letter: Default::default(),
        };
        let shards = if config.is_broker { stage.rng.usize(1..THREADS) } else { 0 };
        let descriptors = pick(&mut stage.rng, &[24, 4096, 4096]);
        let capacity = Capacity::new(&config, shards, descriptors, u64::MAX);
        let (voters, now) = (config.voters.clone(), shared.now(stage));
        let node = Arc::new(Node::new(config, "simulated".into(), disk, capacity));
        let (mut control, raft_log) =
            Control::open(node.clone(), voters, Vec::new(), stage.rng.u64(..), now)?;
        control.limit_bootstrap_level(stage.plan.founding_level);
        let shards = (0..shards).map(|index| {
            let shard = Shard::new(node.clone(), index as u16, stage.rng.u64(..), now);
            ShardThread::new(Actor::Shard(run.node, index), shard)
        });
        let shards = shards.collect();
        stage.agenda.wake(Actor::Control(run.node), stage.agenda.now);
        Ok(Self { node, shared, control: ControlThread::new(control), shards, raft_log })
    }

    pub fn control(&self) -> &Control {
        &self.control.control
    }

    /// False if nothing listens.
    pub fn accept(&mut self, socket: Socket, port: u16, stage: &mut Stage) -> bool {
        let Shared { run, is_listening: true, .. } = self.shared else { return false };
        let owner = match port >= CONTROLLER_PORTS {
            true => Actor::Control(run.node),
            false => Actor::Shard(run.node, stage.rng.usize(..self.shards.len())),
        };
        stage.accept(socket, owner, run);
        let letter = Letter::Connection(socket, self.node.next_connection());
        if let (Actor::Shard(..), Some(backlog)) = (owner, &mut self.shared.backlog) {
            backlog.push((owner, letter));
        } else {
            self.deliver(owner, letter);
            stage.agenda.wake(owner, stage.agenda.now);
        }
        true
    }

    pub fn deliver(&mut self, to: Actor, letter: Letter) {
        match to {
            Actor::Shard(_, index) => self.shards[index].mailbox.push(letter),
            _ => self.control.mailbox.push(letter),
        }
    }

    pub fn work(&mut self, work: DiskWork) -> Result<Letter, Exit> {
        Ok(match work {
            DiskWork::Write(slot, write) => {
                let outcome = write.run();
                Letter::Written(slot, write, outcome)
            }
            DiskWork::Job(job) => Letter::Messages(vec![(job.run)()]),
            DiskWork::Persist(seq, write) => {
                let log = self.raft_log.as_mut().expect("only a controller persists");
                log.write(&write).map_err(|error| Exit::Fatal(error.to_string()))?;
                Letter::Persisted(seq)
            }
        })
    }

    pub fn turn(&mut self, thread: Actor, stage: &mut Stage) -> Result<(), Exit> {
        match thread {
            Actor::Shard(_, index) => self.shards[index].turn(&mut self.shared, stage),
            _ => return self.control.turn(&mut self.shared, stage),
        }
        Ok(())
    }
}
