//! One incarnation of a node: its threads, its listeners, and the mailboxes between the threads.

use std::error::Error;
use std::sync::Arc;

use penstock_broker::{Capacity, Control, Node, Pool, Resources, Shard};
use penstock_config::NodeConfig;
use penstock_core::metadata::FeatureLevel;
use penstock_core::{Millis, Now};
use penstock_remote::Remote;
use penstock_storage::data_dirs;
use penstock_storage::disk::SharedDisk;
use penstock_storage::raft_log::RaftLog;

use super::control_thread::ControlThread;
use super::hangs::Hangs;
use super::shard_thread::ShardThread;
use crate::actor::{Actor, Incarnation, THREADS};
use crate::environment::{DiskWork, Envelope, Environment, Event, Socket};
use crate::plan::{CONTROLLER_PORTS, pick};

/// What the steady clock reads as a process starts, as in the real runtime.
const HEAD_START_MS: Millis = 3_600_000;
const SLOW_DISK_MS: Millis = 100;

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

/// The state that all threads of a process share.
pub struct Shared {
    pub incarnation: Incarnation,
    pub is_listening: bool,
    pub hangs: Hangs,
    /// Connections that wait for the node to be ready, each with the shard that will take it.
    backlog: Option<Vec<(Actor, Envelope)>>,
    started: Millis,
    /// When the last envelope arrives, by sender and then by receiver.
    last_arrival: [[Millis; THREADS]; THREADS],
}

impl Shared {
    pub fn now(&self, env: &Environment) -> Now {
        Now { steady_ms: HEAD_START_MS + env.clock.now - self.started, wall_ms: env.wall_ms() }
    }

    pub fn wake(&self, thread: Actor, steady_ms: Millis, env: &mut Environment) {
        env.clock.wake(thread, steady_ms.saturating_sub(HEAD_START_MS) + self.started);
    }

    /// Posts an envelope. Envelopes keep their order only from one sender to one mailbox.
    pub fn post(&mut self, from: Actor, to: Actor, envelope: Envelope, env: &mut Environment) {
        let last = &mut self.last_arrival[from.index() % THREADS][to.index() % THREADS];
        *last = (env.clock.now + env.delay(env.plan.mailbox_ms)).max(*last);
        env.clock.schedule(*last, Event::Envelope(self.incarnation, to, envelope));
    }

    pub fn submit(&self, owner: Actor, work: DiskWork, env: &mut Environment) {
        let is_slow = env.clock.now < self.hangs.slow_until;
        let usual_ms = match &work {
            DiskWork::Job(job)
                if matches!(job.pool, Pool::Upload | Pool::Download) && !env.faults_are_over() =>
            {
                pick(&mut env.rng, &[5, 5, 5, 30, 30, 500])
            }
            _ if is_slow => SLOW_DISK_MS,
            _ => env.plan.disk_ms,
        };
        let at = env.clock.now + env.delay(usual_ms);
        env.clock.schedule(at, Event::Disk(self.incarnation, owner, work));
    }

    pub fn become_ready(&mut self, env: &mut Environment) {
        for (shard, envelope) in self.backlog.take().unwrap_or_default() {
            self.post(Actor::Control(self.incarnation.node), shard, envelope, env);
        }
    }
}

impl Process {
    /// Starts a process, with a number of shards that is drawn anew for each incarnation.
    pub fn start(
        incarnation: Incarnation,
        config: NodeConfig,
        disk: SharedDisk,
        is_old: bool,
        env: &mut Environment,
    ) -> Result<Self, Box<dyn Error>> {
        let shared = Shared {
            incarnation,
            is_listening: true,
            hangs: Hangs::default(),
            backlog: Some(Vec::new()),
            started: env.clock.now,
            last_arrival: Default::default(),
        };
        let shards = if config.is_broker { env.rng.usize(1..THREADS) } else { 0 };
        let descriptors = pick(&mut env.rng, &[24, 4096, 4096]);
        let capacity = Capacity {
            replicas_per_turn: env.plan.replicas_per_turn,
            load_window_ms: env.plan.load_window_ms,
            copy_step_bytes: 640,
            compactions: pick(&mut env.rng, &[1, shards.max(1)]),
            ..Capacity::new(&config, shards, Resources::with_descriptors(descriptors))
        };
        let (dirs, now) = (data_dirs::open(&*disk, &config, None, &mut env.rng)?, shared.now(env));
        let mut node = Node::new(config, dirs.cluster_id, disk, capacity);
        if env.plan.is_tiered() {
            let mut remote = Remote::new(env.bucket.clone());
            (remote.chunk_bytes, remote.page_segments) = (pick(&mut env.rng, &[1, 300]), 4);
            node.capacity.chunk_cache_bytes = pick(&mut env.rng, &[4000, 1 << 20]);
            (node.remote, node.capacity.remote_sweep_ms) = (Some(remote), 1500);
        }
        node.links.connector = Some(Box::new(env.source.clone()));
        let node = Arc::new(node);
        let (mut control, raft_log) =
            Control::open(node.clone(), dirs.voters, dirs.credentials, env.rng.u64(..), now)?;
        if is_old {
            control.limit_level(FeatureLevel::V1);
        }
        if env.rng.bool() {
            control.shuffle_replicas(env.rng.u64(..));
        }
        let shards = (0..shards).map(|index| {
            let shard = Shard::new(node.clone(), index as u16, env.rng.u64(..), now);
            ShardThread::new(Actor::Shard(incarnation.node, index), shard)
        });
        let shards = shards.collect();
        env.clock.wake(Actor::Control(incarnation.node), env.clock.now);
        Ok(Self { node, shared, control: ControlThread::new(control), shards, raft_log })
    }

    pub fn control(&self) -> &Control {
        &self.control.control
    }

    /// Accepts a connection. Returns false if the node is not listening.
    pub fn accept(&mut self, socket: Socket, port: u16, env: &mut Environment) -> bool {
        let Shared { incarnation, is_listening: true, .. } = self.shared else { return false };
        let owner = match port >= CONTROLLER_PORTS {
            true => Actor::Control(incarnation.node),
            false => Actor::Shard(incarnation.node, env.rng.usize(..self.shards.len())),
        };
        env.accept(socket, owner, incarnation);
        let envelope = Envelope::Connection(socket, self.node.next_connection());
        if let (Actor::Shard(..), Some(backlog)) = (owner, &mut self.shared.backlog) {
            backlog.push((owner, envelope));
        } else {
            self.deliver(owner, envelope);
            env.clock.wake(owner, env.clock.now);
        }
        true
    }

    pub fn deliver(&mut self, to: Actor, envelope: Envelope) {
        match to {
            Actor::Shard(_, index) => self.shards[index].mailbox.push(envelope),
            _ => self.control.mailbox.push(envelope),
        }
    }

    pub fn work(&mut self, work: DiskWork) -> Result<Envelope, Exit> {
        Ok(match work {
            DiskWork::Write(slot, _, write) => {
                let outcome = write.run();
                Envelope::Written(slot, write, outcome)
            }
            DiskWork::Job(job) => Envelope::ToShard(vec![(job.run)()]),
            DiskWork::Persist(seq, write) => {
                let log = self.raft_log.as_mut().expect("only a controller persists");
                log.write(&write).map_err(|error| Exit::Fatal(error.to_string()))?;
                Envelope::Persisted(seq)
            }
        })
    }

    pub fn turn(&mut self, thread: Actor, env: &mut Environment) -> Result<(), Exit> {
        match thread {
            Actor::Shard(_, index) => self.shards[index].turn(&mut self.shared, env),
            _ => return self.control.turn(&mut self.shared, env),
        }
        Ok(())
    }
}
