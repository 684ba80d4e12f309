//! A node's read-only HTTP listener, for metrics, health checks and the console. It runs on its own
//! threads, at a lower priority than the shards. The Kafka listeners serve its page cache scan too.

mod access;
mod api;
mod cache_reporter;
mod client;
mod counters;
mod data_dirs;
mod health;
mod metrics;
mod partition_counts;
mod routes;
mod scan;
mod server;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use penstock_config::DEFAULT_HTTP_LISTENER;
use penstock_core::Endpoint;
use penstock_net::SocketOptions;

use crate::inspector::Inspector;

/// The state that the routes share.
struct Monitor {
    inspector: Inspector,
    counters: Arc<counters::Counters>,
    scanner: Arc<scan::Scanner>,
    access: access::AccessPolicy,
}

/// Gives the node its cache reporter, and serves `http.listener`, if it is set, until the process
/// ends. Returns the bound address.
pub fn start(inspector: Inspector) -> Result<Option<SocketAddr>> {
    let counters = Arc::new(counters::Counters::new(inspector.clone()));
    let scanner = Arc::new(scan::Scanner::new(inspector.clone(), counters.clone()));
    let reporter = cache_reporter::ScanReporter(scanner.clone());
    inspector.node().cache_reporter.get_or_init(|| Box::new(reporter));
    let config = &inspector.node().config;
    let Some(address) = &config.http_listener else { return Ok(None) };
    let sockets = match listen(address) {
        Ok(sockets) => sockets,
        // Nodes that share a machine all have this default address, and only one can bind it.
        Err(error) if !config.has_file && address.to_string() == DEFAULT_HTTP_LISTENER => {
            tracing::warn!("{error}. This node goes on without metrics and the console");
            return Ok(None);
        }
        Err(error) => return Err(error),
    };
    let bound = sockets[0].local_addr().context("cannot read the address of http.listener")?;
    let monitor = Monitor {
        access: access::AccessPolicy::new(config, bound.ip().is_loopback()),
        scanner,
        counters,
        inspector,
    };
    server::spawn(sockets, Arc::new(monitor)).context("cannot start serving http.listener")?;
    Ok(Some(bound))
}

fn listen(address: &Endpoint) -> Result<Vec<TcpListener>> {
    let options =
        SocketOptions { send_buffer_bytes: None, receive_buffer_bytes: None, backlog: 128 };
    penstock_net::listen(&address.host, address.port, options).map_err(|error| {
        anyhow!("cannot serve HTTP on {address}: {}. Choose another http.listener", error.cause)
    })
}
