//! A proxy between the clients and one broker, which can drop a Produce response.

use std::io::{self, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result};
use kafka_protocol::messages::ApiKey;
use penstock_core::Endpoint;
use penstock_protocol::frame;

use crate::temp_cluster::HOST;

/// A proxy serves until the process ends.
pub(super) struct Proxy {
    pub address: Endpoint,
    drops_next_response: Arc<AtomicBool>,
}

impl Proxy {
    pub fn to(broker: Endpoint) -> Result<Self> {
        let listener = TcpListener::bind((HOST, 0)).context("cannot listen for a proxy")?;
        let address = Endpoint { host: HOST.into(), port: listener.local_addr()?.port() };
        let drops_next_response = Arc::new(AtomicBool::new(false));
        let order = drops_next_response.clone();
        std::thread::Builder::new().name("proxy".into()).spawn(move || {
            for client in listener.incoming().flatten() {
                // On an error the client's connection is closed, just as if the broker were down.
                let _ = join(client, &broker, order.clone());
            }
        })?;
        Ok(Self { address, drops_next_response })
    }

    /// Drops the next Produce response, and closes its connection.
    pub fn drop_next_response(&self) {
        self.drops_next_response.store(true, SeqCst);
    }

    pub fn is_armed(&self) -> bool {
        self.drops_next_response.load(SeqCst)
    }
}

fn join(
    client: TcpStream,
    broker: &Endpoint,
    drops_next_response: Arc<AtomicBool>,
) -> io::Result<()> {
    let broker = TcpStream::connect((broker.host.as_str(), broker.port))?;
    let produces = Arc::new(AtomicBool::new(false));
    let seen = produces.clone();
    relay(client.try_clone()?, broker.try_clone()?, move |request| {
        seen.fetch_or(request.starts_with(&(ApiKey::Produce as i16).to_be_bytes()), SeqCst);
        true
    })?;
    relay(broker, client, move |_| {
        !(produces.load(SeqCst) && drops_next_response.swap(false, SeqCst))
    })
}

/// Copies frames until either side closes or `passes` rejects a frame, and then closes both sides.
fn relay(
    mut from: TcpStream,
    mut to: TcpStream,
    passes: impl Fn(&[u8]) -> bool + Send + 'static,
) -> io::Result<()> {
    to.set_nodelay(true)?;
    let copy = move || {
        while let Ok(Ok(body)) = frame::read(&mut from, usize::MAX)
            && passes(&body)
            && to.write_all(&frame::of(&[&body])).is_ok()
        {}
        let _ = [from, to].map(|stream| stream.shutdown(Shutdown::Both));
    };
    std::thread::Builder::new().name("relay".into()).spawn(copy).map(drop)
}
