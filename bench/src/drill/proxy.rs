//! Stands between the clients and one broker, so that a reply can be lost on its way back.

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

/// It serves until the process ends.
pub(super) struct Proxy {
    pub address: Endpoint,
    loses_a_reply: Arc<AtomicBool>,
}

impl Proxy {
    pub fn to(broker: Endpoint) -> Result<Self> {
        let listener = TcpListener::bind((HOST, 0)).context("cannot listen for a proxy")?;
        let address = Endpoint { host: HOST.into(), port: listener.local_addr()?.port() };
        let loses_a_reply = Arc::new(AtomicBool::new(false));
        let order = loses_a_reply.clone();
        std::thread::Builder::new().name("proxy".into()).spawn(move || {
            for client in listener.incoming().flatten() {
                // The client is hung up on, which is all that it would learn of a broker that is down.
                let _ = join(client, &broker, order.clone());
            }
        })?;
        Ok(Self { address, loses_a_reply })
    }

    /// The next reply to a produce is not passed on, and its connection is cut.
    pub fn lose_a_reply(&self) {
        self.loses_a_reply.store(true, SeqCst);
    }

    pub fn is_armed(&self) -> bool {
        self.loses_a_reply.load(SeqCst)
    }
}

fn join(client: TcpStream, broker: &Endpoint, loses_a_reply: Arc<AtomicBool>) -> io::Result<()> {
    let broker = TcpStream::connect((broker.host.as_str(), broker.port))?;
    let produces = Arc::new(AtomicBool::new(false));
    let seen = produces.clone();
    relay(client.try_clone()?, broker.try_clone()?, move |request| {
        seen.fetch_or(request.starts_with(&(ApiKey::Produce as i16).to_be_bytes()), SeqCst);
        true
    })?;
    relay(broker, client, move |_| !(produces.load(SeqCst) && loses_a_reply.swap(false, SeqCst)))
}

/// Copies frames until either side ends or one does not pass, and then cuts both.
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
