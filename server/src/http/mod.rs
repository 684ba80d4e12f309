//! A node's HTTP listener: metrics, health and the console. It runs on threads of its own, which
//! give way to the shards, and it changes nothing.

mod api;
mod client;
mod counters;
mod guard;
mod health;
mod metrics;
mod routes;
mod server;
mod space;
mod survey;
mod tally;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use crate::inspector::Inspector;
use anyhow::{Context, Result, anyhow};
use penstock_config::DEFAULT_HTTP_LISTENER;
use penstock_core::Endpoint;
use penstock_net::SocketOptions;

/// All that the routes share.
struct Monitor {
    inspector: Inspector,
    counters: Arc<counters::Counters>,
    surveys: Arc<survey::Surveys>,
    guard: guard::Guard,
}

/// Serves `http.listener`, if there is one, for as long as the process lasts. Gives its address.
pub fn start(inspector: Inspector) -> Result<Option<SocketAddr>> {
    let config = &inspector.node().config;
    let Some(address) = &config.http_listener else { return Ok(None) };
    let sockets = match listen(address) {
        Ok(sockets) => sockets,
        // Several nodes on one machine all have this default.
        Err(error) if !config.has_file && address.to_string() == DEFAULT_HTTP_LISTENER => {
            tracing::warn!("{error}. This node goes on without metrics and the console");
            return Ok(None);
        }
        Err(error) => return Err(error),
    };
    let bound = sockets[0].local_addr().context("cannot read the address of http.listener")?;
    let counters = Arc::new(counters::Counters::new(inspector.clone()));
    let monitor = Monitor {
        guard: guard::Guard::new(config, bound.ip().is_loopback()),
        surveys: Arc::new(survey::Surveys::new(inspector.clone(), counters.clone())),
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
