//! Gives a node its threads, rings and sockets, and serves its metrics and its console.

mod acceptor;
mod access_services;
mod address_limits;
pub mod bucket;
mod certificates;
mod control_thread;
mod controller_authenticator;
mod http;
mod inspector;
mod io_backend;
mod link_connector;
mod logging;
mod pools;
mod send_queue;
mod shard_thread;
mod shared;

pub use http::HttpAddresses;
use std::io::Write;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use penstock_broker::{Capacity, Control, Node, NodeStatus, Resources, layers};
use penstock_config::NodeConfig;
use penstock_core::Endpoint;
use penstock_host::{ShardCpu, ShardSettings, numa};
use penstock_net::{Doorbell, Mailbox, SocketOptions};
use penstock_remote::Remote;
use penstock_storage::data_dirs::DataDirs;
use penstock_storage::disk::RealDisk;

use acceptor::Acceptor;
use certificates::Certificates;
use inspector::Inspector;
use io_backend::IoChoice;
pub use logging::LogWriter;
use pools::Pools;
use shared::{ControlEnvelope, Shared};

/// A mailbox holds this many envelopes for each shard, and at least `MAILBOX_CAPACITY`. A shard sends
/// another shard one envelope of messages in a turn.
const ENVELOPES_PER_SHARD: usize = 4;
const MAILBOX_CAPACITY: usize = 256;

/// Runs a node on the calling thread until a signal to stop or a fatal error. Once clients can
/// connect, `ready` is given each pinned shard's CPU and the address of the HTTP listener. No other thread
/// may have been started yet.
pub fn run(
    mut config: NodeConfig,
    dirs: &DataDirs,
    seed: u64,
    ready: impl FnOnce(&[Option<usize>], HttpAddresses),
) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(seed);
    // A panic aborts in every build profile, because a node with a dead thread must not look alive.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if LogWriter.flush().is_ok() {
            report(panic);
        }
        std::process::abort();
    }));
    let signals = penstock_host::stop_signals();
    signals.thread_block().context("cannot block signals")?;
    // With SIGXFSZ blocked, a write past `ulimit -f` fails as it would on a full disk.
    SigSet::from(Signal::SIGXFSZ).thread_block().context("cannot block signals")?;
    logging::start_thread().context("cannot start a thread")?;
    let io = IoChoice::new(config.io_backend)?;
    let placed = if config.is_broker { place_shards(&config)? } else { Vec::new() };
    let cpus: Vec<_> = placed.iter().map(|it| it.map(|it| it.cpu)).collect();
    let capacity = capacity(&mut config, cpus.len())?;
    let certificates = Certificates::load(&config)?;
    let (mut for_clients, mut for_controllers) = (Vec::new(), Vec::new());
    for (place, listener) in config.listeners.iter().enumerate() {
        let options = SocketOptions {
            send_buffer_bytes: config.socket_send_buffer_bytes,
            receive_buffer_bytes: config.socket_receive_buffer_bytes,
            backlog: config.socket_listen_backlog,
        };
        let Endpoint { host, port } = &listener.bind;
        if listener.is_controller {
            let sockets = penstock_net::listen(host, *port, options)?;
            for_controllers.extend(sockets.into_iter().map(|socket| (place, socket)));
        } else {
            let sockets = penstock_net::bind(host, *port, options)?;
            for_clients.extend(sockets.into_iter().map(|socket| (place, socket)));
        }
    }

    let pools = Pools::start(&config, &capacity).context("cannot start a thread")?;
    let mut node = Node::new(config, dirs.cluster_id.clone(), Arc::new(RealDisk), capacity);
    if let Some(url) = node.config.remote.url.as_ref().filter(|_| node.config.is_broker) {
        let bucket = bucket::open(url, Some(&node.cluster_id), node.capacity.shards.div_ceil(4));
        node.remote = Some(Remote::new(
            bucket.with_context(|| format!("cannot use remote.log.storage.url, {url}"))?,
        ));
    }
    node.links.connector = Some(Box::new(link_connector::LinkConnector));
    access_services::prepare(&mut node)?;
    let audit_log = node.audit_log.clone();
    node.numa_nodes = placed.iter().flatten().filter_map(|it| it.numa_node).collect();
    // A memory policy that the operator has set stays in force.
    let memory_nodes: Vec<_> =
        placed.iter().map(|it| (*it)?.numa_node.filter(|_| !numa::has_policy())).collect();
    let limits = shard_thread::limits(&node);
    let shared = Arc::new(Shared {
        status: Mutex::new((NodeStatus::new(&node.config), Instant::now())),
        node: Arc::new(node),
        started: Instant::now(),
        shards: memory_nodes.iter().map(|it| mailbox(cpus.len(), *it)).collect::<Result<_>>()?,
        control: mailbox(cpus.len(), None)?,
        memory_nodes,
        connections: cpus.iter().map(|_| AtomicUsize::new(0)).collect(),
        io,
        pools,
        certificates,
    });
    let http_addresses = http::start(Inspector::new(shared.clone(), &cpus))?;
    let now = shared.now(Instant::now());
    let (voters, credentials) = (dirs.voters.clone(), dirs.credentials.clone());
    let (control, raft_log) =
        Control::open(shared.node.clone(), voters, credentials, rng.u64(..), now)?;
    access_services::start(&shared.node)?;
    let mut acceptor = Some(Acceptor::new(for_clients));
    for (index, &cpu) in (0..).zip(&cpus) {
        shard_thread::spawn(
            shared.clone(),
            (index, cpu),
            limits.clone(),
            rng.u64(..),
            acceptor.take(),
        )
        .context("cannot start a thread")?;
    }
    forward_signals(signals, shared.clone())?;
    watch_certificates(shared.clone())?;
    let outcome = control_thread::run(shared, control, raft_log, for_controllers, || {
        ready(&cpus, http_addresses)
    });
    audit_log.iter().for_each(|log| log.close());
    outcome
}

/// Each shard's CPU, or `None` for a shard that is not pinned.
fn place_shards(config: &NodeConfig) -> Result<Vec<Option<ShardCpu>>> {
    let settings = ShardSettings {
        count: config.num_shards,
        listed: config.shard_cpus.as_deref(),
        avoids_smt_siblings: !config.shards_use_smt_siblings,
        avoids_irq_cores: !config.shards_use_irq_cpus,
    };
    let is_pinned = penstock_host::pins_shards(&settings);
    Ok(penstock_host::shard_cpus(&settings)?
        .into_iter()
        .map(|it| is_pinned.then_some(it))
        .collect())
}

fn mailbox<T>(shards: usize, numa_node: Option<usize>) -> Result<Mailbox<T>> {
    let doorbell = Doorbell::new().context("cannot make an eventfd")?;
    numa::prefer(numa_node);
    let mailbox = Mailbox::new(MAILBOX_CAPACITY.max(ENVELOPES_PER_SHARD * shards), doorbell);
    numa::prefer(None);
    Ok(mailbox)
}

fn capacity(config: &mut NodeConfig, shards: usize) -> Result<Capacity> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).context("cannot read ulimit -n")?;
    let descriptors = setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard);
    let (address_space, _) = getrlimit(Resource::RLIMIT_AS).context("cannot read ulimit -v")?;
    let memory = penstock_host::memory::usable_bytes().unwrap_or(u64::MAX);
    let lowered = config.fit_to_memory(memory as usize, shards).join(", ");
    if config.is_broker && !lowered.is_empty() {
        tracing::info!(
            "to fit {} MiB of memory, these defaults are lower: {lowered}",
            memory >> 20
        );
    }
    let capacity = Capacity::new(config, shards, Resources { descriptors, address_space, memory });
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

/// Starts a thread that reloads changed key stores and trust stores, if the node uses TLS.
fn watch_certificates(shared: Arc<Shared>) -> Result<()> {
    if !shared.certificates.has_tls() {
        return Ok(());
    }
    let watch = move || {
        loop {
            std::thread::sleep(certificates::RELOAD_INTERVAL);
            let image = shared.status.lock().expect("a panic ends the process").0.image.clone();
            shared.certificates.reload(layers(&image, &shared.node.config).node);
        }
    };
    let thread = std::thread::Builder::new().name("certificates".into());
    thread.spawn(watch).map(drop).context("cannot start a thread")
}

fn forward_signals(signals: SigSet, shared: Arc<Shared>) -> Result<()> {
    let thread = std::thread::Builder::new().name("signals".into()).stack_size(128 << 10);
    let wait = move || {
        while let Ok(signal) = signals.wait() {
            shared.control.post(ControlEnvelope::Signal(signal));
        }
    };
    thread.spawn(wait).map(drop).context("cannot start a thread")
}
