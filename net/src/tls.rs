//! TLS over a non-blocking socket. Bytes pass through one scratch buffer that a thread's
//! connections share, so each holds no more than one piece of it.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::ops::Range;

use crate::CloseCause;

/// The size of the scratch buffer.
pub(crate) const PIECE_BYTES: usize = 128 << 10;
const LEAST_READ_BYTES: usize = 4 << 10;
/// A record of TLS 1.2, before encryption starts, with the fatal alert `handshake_failure`.
const HANDSHAKE_FAILURE: [u8; 7] = [21, 3, 3, 0, 2, 2, 40];

pub(crate) struct Tls {
    session: rustls::Connection,
    /// Bytes that were taken from the socket, and are not yet decrypted.
    unread: Vec<u8>,
}

/// Reads from the socket. Returns `None` if the socket has nothing.
fn receive(mut socket: &TcpStream, buffer: &mut [u8]) -> Result<Option<usize>, CloseCause> {
    match socket.read(buffer) {
        Ok(0) => Err(CloseCause::Hangup),
        Ok(size) => Ok(Some(size)),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(CloseCause::Io(error)),
    }
}

impl Tls {
    pub fn new(mut session: rustls::Connection) -> Box<Self> {
        session.set_buffer_limit(None);
        Box::new(Self { session, unread: Vec::new() })
    }

    pub fn is_handshaking(&self) -> bool {
        self.session.is_handshaking()
    }

    pub fn has_unsent(&self) -> bool {
        self.session.wants_write()
    }

    /// The peer's own certificate, which has been verified.
    pub fn certificate(&self) -> Option<Vec<u8>> {
        Some(self.session.peer_certificates()?.first()?.to_vec())
    }

    /// Decrypts the start of `input`.
    fn feed(
        &mut self,
        socket: &TcpStream,
        scratch: &[u8],
        input: &mut Range<usize>,
    ) -> Result<(), CloseCause> {
        match self.session.read_tls(&mut &scratch[input.clone()]).map_err(CloseCause::Io)? {
            0 => return Err(CloseCause::Hangup),
            taken => input.start += taken,
        }
        self.session.process_new_packets().map(drop).map_err(|error| {
            let _ = self.send_alert(socket, &error);
            CloseCause::Tls(error)
        })
    }

    /// Tells the peer why the session has failed.
    fn send_alert(&mut self, mut socket: &TcpStream, error: &rustls::Error) -> io::Result<()> {
        let is_old = self.session.protocol_version() == Some(rustls::ProtocolVersion::TLSv1_2);
        if is_old && matches!(error, rustls::Error::NoCertificatesPresented) {
            // rustls would say `certificate_required`, which TLS 1.2 lacks: see RFC 5246, 7.4.6.
            self.session.write_tls(&mut io::sink())?;
            return socket.write_all(&HANDSHAKE_FAILURE);
        }
        self.send(socket).map(drop)
    }

    /// Reads once, and stops at the end of the handshake. Returns true if more may be readable.
    pub fn continue_handshake(
        &mut self,
        socket: &TcpStream,
        scratch: &mut [u8],
    ) -> Result<bool, CloseCause> {
        let Some(size) = receive(socket, scratch)? else { return Ok(false) };
        let mut input = 0..size;
        while !input.is_empty() && self.is_handshaking() {
            self.feed(socket, scratch, &mut input)?;
        }
        self.unread = scratch[input].into();
        Ok(true)
    }

    /// Adds at most `room` bytes to `plain`, and fewer only if no more have come.
    pub fn read(
        &mut self,
        socket: &TcpStream,
        scratch: &mut [u8],
        plain: &mut Vec<u8>,
        room: usize,
    ) -> Result<usize, CloseCause> {
        let (start, mut input, mut is_drained) = (plain.len(), 0..self.unread.len(), false);
        scratch[input.clone()].copy_from_slice(&std::mem::take(&mut self.unread));
        let mut fill = || {
            while let left @ 1.. = start + room - plain.len() {
                let mut reader = self.session.reader();
                match reader.fill_buf() {
                    Ok([]) => return Err(CloseCause::Hangup),
                    Ok(ready) => {
                        let taken = ready.len().min(left);
                        plain.extend_from_slice(&ready[..taken]);
                        reader.consume(taken);
                    }
                    Err(_) if !input.is_empty() => self.feed(socket, scratch, &mut input)?,
                    Err(_) if is_drained => break,
                    Err(_) => {
                        let wanted = left.clamp(LEAST_READ_BYTES, scratch.len());
                        input = 0..receive(socket, &mut scratch[..wanted])?.unwrap_or(0);
                        is_drained = input.len() < wanted;
                    }
                }
            }
            Ok(())
        };
        let outcome = fill();
        self.unread = scratch[input].into();
        match outcome {
            // The next read meets the end of the stream again, and reports it.
            Err(CloseCause::Hangup | CloseCause::Io(_)) if plain.len() > start => {}
            outcome => outcome?,
        }
        Ok(plain.len() - start)
    }

    pub fn encrypt(&mut self, plain: &[u8]) -> io::Result<()> {
        self.session.writer().write_all(plain)
    }

    /// Returns true if the socket took everything that has been encrypted.
    pub fn send(&mut self, mut socket: &TcpStream) -> io::Result<bool> {
        while self.session.wants_write() {
            match self.session.write_tls(&mut socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
        Ok(true)
    }

    pub fn close_notify(&mut self, socket: &TcpStream) {
        self.session.send_close_notify();
        let _ = self.send(socket);
    }
}
