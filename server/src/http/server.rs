//! Serves HTTP/1.1, plain or over TLS, on one thread, with limits on connections, header size and idle time.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use crate::http::Monitor;
use crate::http::routes::{self, Ends};

/// The limit for each listening socket. One more connection closes the oldest, so that idle
/// connections cannot shut out a probe.
const MAX_CONNECTIONS: usize = 32;
/// The limit under TLS, where a whole team may be looking and a browser opens six connections.
const MAX_TLS_CONNECTIONS: usize = 128;
const MAX_HEADER_BYTES: usize = 32 << 10;
/// The time to read a request's headers, which is also how long a connection may stay idle.
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// The number of worker threads that build responses.
const WORKERS: usize = 8;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Each socket has the index of the Kafka listener whose certificate it serves, if it has TLS.
pub(crate) fn spawn(
    sockets: Vec<(std::net::TcpListener, Option<usize>)>,
    monitor: Arc<Monitor>,
) -> io::Result<()> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().max_blocking_threads(WORKERS).thread_name("http").build()?;
    let entered = runtime.enter();
    for (socket, tls) in sockets {
        runtime.spawn(accept(TcpListener::from_std(socket)?, tls, monitor.clone()));
    }
    drop(entered);
    let serve = move || {
        // The worker threads inherit this priority.
        penstock_host::lower_priority();
        runtime.block_on(std::future::pending::<()>());
    };
    std::thread::Builder::new().name("http".into()).spawn(serve).map(drop)
}

async fn accept(listener: TcpListener, tls: Option<usize>, monitor: Arc<Monitor>) {
    let mut open = Vec::<JoinHandle<()>>::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Most likely the process is out of descriptors for now.
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() >= if tls.is_some() { MAX_TLS_CONNECTIONS } else { MAX_CONNECTIONS } {
            let oldest = open.remove(0);
            oldest.abort();
            let _ = oldest.await;
        }
        open.push(tokio::spawn(secure(socket, tls, monitor.clone())));
    }
}

async fn secure(socket: TcpStream, tls: Option<usize>, monitor: Arc<Monitor>) {
    let (Ok(local), Ok(peer)) = (socket.local_addr(), socket.peer_addr()) else { return };
    let ends = Ends {
        local: local.ip(),
        peer: peer.ip(),
        has_tls: tls.is_some(),
        client_certificate: None,
    };
    let Some(listener) = tls else { return serve(socket, &ends, monitor).await };
    let config =
        monitor.inspector.tls_config(listener).expect("the settings chose a listener with TLS");
    let handshake = tokio_rustls::TlsAcceptor::from(config).accept(socket);
    let login = monitor.login.as_ref().expect("https.listener has a login");
    let stream = match tokio::time::timeout(HEADER_TIMEOUT, handshake).await {
        Ok(Ok(stream)) => stream,
        // TLS reports its own refusals as invalid data. Any other error is a client that went away.
        Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
            return login.audit(ends.peer, Err((None, &format!("TLS failed: {error}"))));
        }
        _ => return,
    };
    let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
    let client_certificate = chain.first().map(|leaf| leaf.to_vec());
    login.audit_certificate(ends.peer, client_certificate.as_deref());
    serve(stream, &Ends { client_certificate, ..ends }, monitor).await;
}

async fn serve(socket: impl AsyncRead + AsyncWrite + Unpin, ends: &Ends, monitor: Arc<Monitor>) {
    let service = service_fn(|request| {
        let monitor = monitor.clone();
        async move { Ok::<_, Infallible>(routes::handle(monitor, request, ends).await) }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    http.max_buf_size(MAX_HEADER_BYTES).half_close(true);
    // Hyper has already answered a bad request, and the error concerns only this client.
    let _ = http.serve_connection(TokioIo::new(socket), service).await;
}
