//! A node's read-only HTTP listeners, for metrics, health checks and the console. They run on their own
//! threads, at a lower priority than the shards. The Kafka listeners serve its reports too.

mod access;
mod api;
mod assets;
mod client;
mod cluster;
mod counters;
mod data_dirs;
mod health;
mod lags;
mod login;
mod metrics;
mod partition_counts;
mod records;
mod reporter;
mod routes;
mod scan;
mod server;
mod sizes;
mod viewer;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use penstock_config::DEFAULT_HTTP_LISTENER;
use penstock_core::Endpoint;
use penstock_net::SocketOptions;
use penstock_schemas::Decoder;

use crate::inspector::Inspector;

const SAMPLE_PERIOD: Duration = Duration::from_secs(1);

/// The state that the routes share.
struct Monitor {
    inspector: Inspector,
    counters: Arc<counters::Counters>,
    scanner: Arc<scan::Scanner>,
    peers: Arc<cluster::Peers>,
    sizes: sizes::Sizes,
    lags: lags::Lags,
    decoder: Option<Decoder>,
    access: access::AccessPolicy,
    login: Option<Arc<login::Login>>,
}

pub(crate) struct HttpError(pub hyper::StatusCode, pub String);

/// The addresses that `http.listener` and `https.listener` are bound to.
#[derive(Clone, Copy, Default)]
pub struct HttpAddresses {
    pub http: Option<SocketAddr>,
    pub https: Option<SocketAddr>,
}

/// Gives the node its reporter, and serves the listeners that are set until the process ends.
pub fn start(inspector: Inspector) -> Result<HttpAddresses> {
    let counters = Arc::new(counters::Counters::new(inspector.clone()));
    let sampler = Arc::new(cluster::Sampler::new(inspector.clone(), counters.clone()));
    let peers = Arc::new(cluster::Peers::new(inspector.clone(), sampler.clone()));
    let scanner = Arc::new(scan::Scanner::new(inspector.clone(), counters.clone(), peers.clone()));
    let reporter = reporter::NodeReporter { scanner: scanner.clone(), sampler: sampler.clone() };
    inspector.node().reporter.get_or_init(|| Box::new(reporter));
    let config = &inspector.node().config;
    let plain = match config
        .http_listener
        .as_ref()
        .map(|address| (address, listen(address, "http.listener")))
    {
        None => Vec::new(),
        // Nodes that share a machine all have this default address, and only one can bind it.
        Some((address, Err(error)))
            if !config.has_file && address.to_string() == DEFAULT_HTTP_LISTENER =>
        {
            tracing::warn!("{error}. This node goes on without metrics and the console");
            Vec::new()
        }
        Some((_, sockets)) => sockets?,
    };
    let (address, tls) = config.https_listener.clone().unzip();
    let secure = address.map(|it| listen(&it, "https.listener")).transpose()?.unwrap_or_default();
    let bound = |sockets: &[TcpListener]| sockets.first().and_then(|it| it.local_addr().ok());
    let addresses = HttpAddresses { http: bound(&plain), https: bound(&secure) };
    let has_console = !secure.is_empty() || (!plain.is_empty() && config.security.has_console);
    start_sampling(sampler, has_console.then(|| peers.clone()))?;
    let monitor = Monitor {
        access: access::AccessPolicy::new(
            config,
            addresses.http.is_none_or(|it| it.ip().is_loopback()),
        ),
        login: tls.map(|listener| Arc::new(login::Login::new(inspector.clone(), listener))),
        decoder: config
            .schema_registry_url
            .as_ref()
            .map(|url| Decoder::new(url.expose()))
            .transpose()?,
        peers,
        sizes: sizes::Sizes::default(),
        lags: lags::Lags::default(),
        scanner,
        counters,
        inspector,
    };
    let sockets =
        plain.into_iter().map(|it| (it, None)).chain(secure.into_iter().map(|it| (it, tls)));
    let sockets: Vec<_> = sockets.collect();
    if !sockets.is_empty() {
        server::spawn(sockets, Arc::new(monitor)).context("cannot start serving HTTP")?;
    }
    Ok(addresses)
}

/// Samples this node every second, and has `peers` follow the brokers if there is a console for them.
fn start_sampling(
    sampler: Arc<cluster::Sampler>,
    peers: Option<Arc<cluster::Peers>>,
) -> Result<()> {
    let sample = move || {
        // The threads that poll the brokers inherit this priority.
        penstock_host::lower_priority();
        loop {
            peers.iter().for_each(|peers| peers.follow_metadata());
            std::thread::sleep(SAMPLE_PERIOD);
            sampler.sample();
        }
    };
    let thread = std::thread::Builder::new().name("sampler".into()).spawn(sample);
    thread.map(drop).context("cannot start a thread")
}

fn listen(address: &Endpoint, setting: &str) -> Result<Vec<TcpListener>> {
    let options =
        SocketOptions { send_buffer_bytes: None, receive_buffer_bytes: None, backlog: 128 };
    penstock_net::listen(&address.host, address.port, options).map_err(|error| {
        anyhow!("cannot serve HTTP on {address}: {}. Choose another {setting}", error.cause)
    })
}
