//! Gives a node its threads, rings and sockets.

mod acceptor;
mod addresses;
mod control_thread;
mod gate;
mod inspector;
mod keys;
mod postbox;
mod shard_thread;

use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, anyhow};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use penstock_config::NodeConfig;
use penstock_core::Now;
use penstock_net::{CloseCause, Doorbell, Mailbox, SocketOptions, ThreadPool};
use penstock_storage::data_dirs::DataDirs;
use penstock_storage::disk::RealDisk;

pub use inspector::{Inspector, ShardSample};

use crate::{Capacity, Control, Node, Standing};
use acceptor::Acceptor;
use control_thread::ControlLetter;
use shard_thread::ShardLetter;

/// In letters. A shard sends another at most one a turn.
const MAILBOX_CAPACITY: usize = 256;
const URGENT_HELPERS: usize = 4;

/// What all of a running node's threads can reach.
struct Shared {
    node: Arc<Node>,
    started: Instant,
    shards: Vec<Mailbox<ShardLetter>>,
    control: Mailbox<ControlLetter>,
    connections: acceptor::Counts,
    /// By lane.
    helpers: [ThreadPool; 5],
    keys: keys::Keys,
    writeback: ThreadPool,
    allocation: ThreadPool,
    /// With when it was set. No shard takes the lock.
    standing: Mutex<(Standing, Instant)>,
}

impl Shared {
    fn micros(&self, instant: Instant) -> u64 {
        /// So that no deadline of zero is mistaken for a time to come, or a recent one.
        const HEAD_START_SECONDS: u64 = 3600;
        let since = instant - self.started;
        (HEAD_START_SECONDS + since.as_secs()) * 1_000_000 + u64::from(since.subsec_micros())
    }

    fn now(&self, instant: Instant) -> Now {
        let wall_ms = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64);
        Now { steady_ms: self.micros(instant) / 1000, wall_ms }
    }
}

/// Runs a node on the calling thread until a signal to stop or a fatal error. `started` may start
/// threads that watch it, and `ready` is given each shard's CPU once clients can connect. No other
/// thread may have been started yet.
pub fn run(
    config: NodeConfig,
    dirs: &DataDirs,
    seed: u64,
    started: impl FnOnce(Inspector) -> Result<()>,
    ready: impl FnOnce(&[usize]),
) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(seed);
    // In any build profile: a node with a dead thread must not look alive.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    let signals = penstock_host::stop_signals();
    signals.thread_block().context("cannot block signals")?;
    // Past `ulimit -f` a write then fails, as on a full disk.
    SigSet::from(Signal::SIGXFSZ).thread_block().context("cannot block signals")?;
    penstock_net::check_io_uring()?;
    let cpus = match config.is_broker {
        true => penstock_host::shard_cpus(config.num_shards, config.shard_cpus.as_deref())
            .map_err(|e| anyhow!(e))?,
        false => Vec::new(),
    };
    let capacity = capacity(&config, cpus.len())?;
    let keys = keys::Keys::load(&config)?;
    let has_logins = config.listeners.iter().any(|listener| listener.security.sasl.is_some());
    let (mut for_clients, mut for_controllers) = (Vec::new(), Vec::new());
    for (place, listener) in config.listeners.iter().enumerate() {
        let options = SocketOptions {
            send_buffer_bytes: config.socket_send_buffer_bytes,
            receive_buffer_bytes: config.socket_receive_buffer_bytes,
            backlog: config.socket_listen_backlog,
        };
        let sockets = penstock_net::listen(&listener.bind.host, listener.bind.port, options)?;
        let list: &mut Vec<_> =
            if listener.is_controller { &mut for_controllers } else { &mut for_clients };
        list.extend(sockets.into_iter().map(|socket| (place, socket)));
    }

    let mailbox = || Doorbell::new().context("cannot make an eventfd");
    let pool = |name, threads| ThreadPool::start(name, threads).context("cannot start a thread");
    let cold =
        ThreadPool::start_humble("cold", config.cold_readers).context("cannot start a thread")?;
    let shared = Arc::new(Shared {
        standing: Mutex::new((Standing::new(&config), Instant::now())),
        node: Arc::new(Node::new(config, dirs.cluster_id.clone(), Arc::new(RealDisk), capacity)),
        started: Instant::now(),
        shards: cpus
            .iter()
            .map(|_| Ok(Mailbox::new(MAILBOX_CAPACITY, mailbox()?)))
            .collect::<Result<_>>()?,
        control: Mailbox::new(MAILBOX_CAPACITY, mailbox()?),
        connections: acceptor::Counts::new(cpus.len()),
        // A shard may have a compaction and a checkpoint out for long.
        helpers: [
            pool("helper", URGENT_HELPERS)?,
            pool("background", 2 * cpus.len() + 1)?,
            pool("checker", cpus.len())?,
            cold,
            pool("passwords", if has_logins { cpus.len().div_ceil(4).max(1) } else { 0 })?,
        ],
        keys,
        writeback: pool("writeback", cpus.len().div_ceil(4))?,
        allocation: pool("allocation", cpus.len().div_ceil(4))?,
    });
    started(Inspector::new(shared.clone(), &cpus))?;
    let now = shared.now(Instant::now());
    let (control, raft_log) = Control::open(
        shared.node.clone(),
        dirs.voters.clone(),
        dirs.seed.clone(),
        rng.u64(..),
        now,
    )?;
    let mut acceptor = Some(Acceptor::new(for_clients));
    for (index, &cpu) in (0..).zip(&cpus) {
        shard_thread::spawn(shared.clone(), index, cpu, rng.u64(..), acceptor.take())
            .context("cannot start a thread")?;
    }
    forward(signals, shared.clone())?;
    keys::watch(shared.clone()).context("cannot start a thread")?;
    control_thread::run(shared, control, raft_log, for_controllers, || ready(&cpus))
}

fn capacity(config: &NodeConfig, shards: usize) -> Result<Capacity> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).context("cannot read ulimit -n")?;
    let descriptors = setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard);
    let (address_space, _) = getrlimit(Resource::RLIMIT_AS).context("cannot read ulimit -v")?;
    let capacity = Capacity::new(config, shards, descriptors, address_space);
    if address_space != nix::sys::resource::RLIM_INFINITY {
        penstock_net::spare_address_space();
    }
    if capacity.request_bytes < config.socket_request_max_bytes {
        tracing::warn!(
            "to fit this process's limit on address space (ulimit -v), requests may have {} bytes, \
             not the {} of socket.request.max.bytes, and list {} items",
            capacity.request_bytes,
            config.socket_request_max_bytes,
            capacity.request_elements
        );
    }
    Ok(capacity)
}

/// Why a connection ended, if that is worth a line in the log.
fn explain(cause: &CloseCause, config: &NodeConfig) -> Option<String> {
    let hint = match cause {
        CloseCause::Tls(error) => {
            return Some(format!("TLS failed: {}", penstock_security::tls::explain(error)));
        }
        CloseCause::Io(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
            return Some(error.to_string());
        }
        CloseCause::Stalled => return Some(cause.to_string()),
        CloseCause::Oversized { limit, .. } if *limit == config.security.max_login_bytes => {
            "sasl.server.max.receive.size, before a login; TLS on this port looks the same"
        }
        CloseCause::Oversized { .. } => {
            "socket.request.max.bytes; TLS or HTTP on this port looks the same"
        }
        CloseCause::AuthTimeout => "authentication.timeout.ms",
        CloseCause::Hangup | CloseCause::Io(_) | CloseCause::Idle => return None,
    };
    Some(format!("{cause} ({hint})"))
}

fn forward(signals: SigSet, shared: Arc<Shared>) -> Result<()> {
    let thread = std::thread::Builder::new().name("signals".into()).stack_size(128 << 10);
    let wait = move || {
        while let Ok(signal) = signals.wait() {
            shared.control.post(ControlLetter::Signal(signal));
        }
    };
    thread.spawn(wait).map(drop).context("cannot start a thread")
}
