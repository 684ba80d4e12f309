//! A non-blocking socket to a broker, which sends and receives frames. All of the load goes through
//! these sockets.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::{Buf, Bytes, BytesMut};
use kafka_protocol::messages::{FetchRequest, ProduceRequest};
use nix::poll::{PollFd, PollFlags};
use penstock_client::Versions;
use penstock_core::Endpoint;
use penstock_protocol::frame;
use penstock_security::{Channel, Dialer, SecuredChannel};
use socket2::SockRef;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_FRAME_BYTES: usize = 1 << 30;
const LEAST_ROOM: usize = 4 << 10;
const MAX_IOVECS: usize = 256;
const TLS_RECORD_BYTES: usize = 16 << 10;

pub(super) struct Socket {
    channel: Channel,
    /// When the SASL session began and how long it lasts, if the broker limits it.
    session: Option<(Instant, Duration)>,
    pub produce_version: i16,
    pub fetch_version: i16,
    pub versions: Versions,
    inbound: BytesMut,
    outbound: VecDeque<Bytes>,
    /// The bytes queued since the socket opened.
    pub queued_bytes: u64,
    pub written_bytes: u64,
    is_readable: bool,
    is_writable: bool,
}

impl Socket {
    /// Connects and blocks until that is done. A separate blocking connection negotiates API
    /// versions.
    pub fn open(address: &Endpoint, dialer: &Dialer) -> Result<Self> {
        let negotiated =
            penstock_client::Connection::open(address, &address.host, dialer, TIMEOUT)?;
        let SecuredChannel { channel, session } =
            penstock_client::dial(address, &address.host, dialer, TIMEOUT)?;
        channel.socket.set_nonblocking(true)?;
        Ok(Self {
            channel,
            session: session.map(|session| (Instant::now(), session)),
            produce_version: negotiated.version::<ProduceRequest>()?,
            fetch_version: negotiated.version::<FetchRequest>()?,
            versions: negotiated.into_versions(),
            inbound: BytesMut::new(),
            outbound: VecDeque::new(),
            queued_bytes: 0,
            written_bytes: 0,
            is_readable: false,
            is_writable: true,
        })
    }

    /// The fraction of the SASL session's lifetime that has passed, if the session expires.
    pub fn session_progress(&self) -> Option<f64> {
        self.session.map(|(began, length)| began.elapsed().div_duration_f64(length))
    }

    pub fn has_unsent(&self) -> bool {
        !self.outbound.is_empty() || self.channel.has_unsent()
    }

    pub fn interest(&self) -> PollFd<'_> {
        let room = if self.is_writable { PollFlags::empty() } else { PollFlags::POLLOUT };
        PollFd::new(std::os::fd::AsFd::as_fd(&self.channel.socket), PollFlags::POLLIN | room)
    }

    /// Records the events of a poll. A hang-up counts as readable, so that the next read reports
    /// it.
    pub fn set_events(&mut self, events: PollFlags) {
        self.is_readable |= events.intersects(!PollFlags::POLLOUT);
        self.is_writable |= events.contains(PollFlags::POLLOUT);
    }

    pub fn queue(&mut self, piece: Bytes) {
        self.queued_bytes += piece.len() as u64;
        self.outbound.extend(Some(piece).filter(|piece| !piece.is_empty()));
    }

    pub fn flush(&mut self) -> io::Result<()> {
        while self.is_writable && !self.outbound.is_empty() {
            let pieces = self.outbound.iter().take(MAX_IOVECS);
            let slices: Vec<_> = pieces.map(|piece| IoSlice::new(piece)).collect();
            let taken = unless_blocked(self.channel.write_vectored(&slices))?;
            let mut written = taken.unwrap_or(0);
            // A short write under TLS means only that the TLS buffer is full, not the socket's.
            self.is_writable = match self.channel.tls {
                Some(_) => taken.is_some(),
                None => written == slices.iter().map(|slice| slice.len()).sum::<usize>(),
            };
            self.written_bytes += written as u64;
            while let Some(piece) = self.outbound.pop_front_if(|piece| piece.len() <= written) {
                written -= piece.len();
            }
            self.outbound.front_mut().into_iter().for_each(|piece| piece.advance(written));
        }
        if self.is_writable && self.channel.has_unsent() {
            self.is_writable = unless_blocked(self.channel.flush())?.is_some();
        }
        Ok(())
    }

    /// Returns the body of the next frame, if it has arrived. A plaintext socket is read at most
    /// once each time it becomes readable.
    pub fn next_frame(&mut self) -> io::Result<Option<Bytes>> {
        loop {
            let end = frame::size(&self.inbound).unwrap_or(frame::PREFIX_BYTES);
            if end > MAX_FRAME_BYTES {
                return Err(ErrorKind::InvalidData.into());
            }
            if let Some(body) = frame::split(&mut self.inbound) {
                return Ok(Some(body));
            }
            if !std::mem::take(&mut self.is_readable) {
                return Ok(None);
            }
            self.receive(end - self.inbound.len())?;
        }
    }

    fn receive(&mut self, missing: usize) -> io::Result<()> {
        // Between frames, reusing the start of the buffer keeps the buffer in the CPU cache.
        if self.inbound.is_empty() {
            let _ = self.inbound.try_reclaim(self.inbound.capacity() + 1);
        }
        self.inbound.reserve(missing.max(LEAST_ROOM));
        if self.channel.tls.is_some() {
            return self.decrypt();
        }
        let received = SockRef::from(&self.channel.socket).recv(self.inbound.spare_capacity_mut());
        match unless_blocked(received)? {
            Some(0) => return Err(ErrorKind::UnexpectedEof.into()),
            // SAFETY: `recv` has filled that many bytes at the start of the spare capacity.
            Some(count) => unsafe { self.inbound.set_len(self.inbound.len() + count) },
            None => {}
        }
        Ok(())
    }

    /// Reads through TLS. TLS may buffer bytes that no poll reports, so the socket counts as
    /// readable until a read would block.
    fn decrypt(&mut self) -> io::Result<()> {
        let filled = self.inbound.len();
        self.inbound.resize(self.inbound.capacity().min(filled + TLS_RECORD_BYTES), 0);
        let received = self.channel.read(&mut self.inbound[filled..]);
        self.inbound.truncate(filled + received.as_ref().map_or(0, |count| *count));
        match unless_blocked(received)? {
            Some(0) => return Err(ErrorKind::UnexpectedEof.into()),
            count => self.is_readable = count.is_some(),
        }
        Ok(())
    }
}

fn unless_blocked<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(None),
        outcome => outcome.map(Some),
    }
}
