//! A client's socket, with or without TLS. The channel blocks if the socket does.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;

use rustls::ClientConnection;

pub struct Channel {
    pub socket: TcpStream,
    pub tls: Option<ClientConnection>,
}

/// Converts a TLS error, which a retry would not fix, to an error of the kind `PermissionDenied`.
pub(crate) fn refusal(error: &rustls::Error) -> io::Error {
    let cause = format!("TLS failed: {}", crate::error::explain(error));
    io::Error::new(ErrorKind::PermissionDenied, cause)
}

/// Retries a call after `EINTR`. The kernel does not restart a call on a socket that has a timeout,
/// and closing an io_uring can interrupt a call even where no signal is handled.
fn uninterrupted(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

impl Channel {
    /// Whether TLS has buffered output that needs a [`flush`](Write::flush).
    pub fn has_unsent(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    pub(crate) fn handshake(&mut self) -> io::Result<()> {
        while self.tls.as_ref().is_some_and(|tls| tls.is_handshaking()) {
            self.flush()?;
            let is_open = match self.receive() {
                Err(error) if error.kind() == ErrorKind::ConnectionReset => false,
                outcome => outcome?,
            };
            if !is_open {
                let cause =
                    "it closed the connection during the TLS handshake; is the listener plaintext?";
                return Err(io::Error::other(cause));
            }
        }
        self.flush()
    }

    /// Reads TLS records, and returns whether the socket is still open.
    fn receive(&mut self) -> io::Result<bool> {
        let tls = self.tls.as_mut().expect("only TLS has records");
        let count = uninterrupted(|| tls.read_tls(&mut self.socket))?;
        if let Err(error) = tls.process_new_packets() {
            // Send the TLS alert, which tells the peer what went wrong.
            let _ = self.flush();
            return Err(refusal(&error));
        }
        Ok(count > 0)
    }
}

impl Read for Channel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let Some(tls) = &mut self.tls else { return self.socket.read(buffer) };
            match tls.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.receive()?,
                outcome => return outcome,
            };
        }
    }
}

impl Write for Channel {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, pieces: &[IoSlice]) -> io::Result<usize> {
        self.flush()?;
        match &mut self.tls {
            Some(tls) => tls.writer().write_vectored(pieces),
            None => self.socket.write_vectored(pieces),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            uninterrupted(|| tls.write_tls(&mut self.socket))?;
        }
        Ok(())
    }
}
