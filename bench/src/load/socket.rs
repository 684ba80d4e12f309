//! A non-blocking connection to a broker, as frames in and out. The generator opens none elsewhere.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::{Buf, Bytes, BytesMut};
use kafka_protocol::messages::{FetchRequest, ProduceRequest};
use nix::poll::{PollFd, PollFlags};
use penstock_core::settings::Endpoint;
use socket2::SockRef;

const PATIENCE: Duration = Duration::from_secs(10);
const MAX_FRAME_BYTES: usize = 1 << 30;
const LEAST_ROOM: usize = 4 << 10;
const MAX_IOVECS: usize = 256;

pub(super) struct Socket {
    stream: TcpStream,
    pub produce_version: i16,
    pub fetch_version: i16,
    inbound: BytesMut,
    outbound: VecDeque<Bytes>,
    /// Since it opened.
    pub queued_bytes: u64,
    pub written_bytes: u64,
    is_readable: bool,
    is_writable: bool,
}

impl Socket {
    /// Blocks. The admin client finds which versions both sides speak.
    pub fn open(address: &Endpoint) -> Result<Self> {
        let greeted = penstock_admin::Connection::open(address, PATIENCE)?;
        let stream = TcpStream::connect((address.host.as_str(), address.port))
            .with_context(|| format!("cannot connect to {address}"))?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            produce_version: greeted.version::<ProduceRequest>()?.min(super::NEWEST_VERSION),
            fetch_version: greeted.version::<FetchRequest>()?.min(super::NEWEST_VERSION),
            inbound: BytesMut::new(),
            outbound: VecDeque::new(),
            queued_bytes: 0,
            written_bytes: 0,
            is_readable: false,
            is_writable: true,
        })
    }

    pub fn interest(&self) -> PollFd<'_> {
        let room = if self.is_writable { PollFlags::empty() } else { PollFlags::POLLOUT };
        PollFd::new(std::os::fd::AsFd::as_fd(&self.stream), PollFlags::POLLIN | room)
    }

    /// A hang-up counts as something to read, which then tells of it.
    pub fn became(&mut self, events: PollFlags) {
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
            let mut written = unless_blocked(self.stream.write_vectored(&slices))?.unwrap_or(0);
            self.is_writable = written == slices.iter().map(|slice| slice.len()).sum::<usize>();
            self.written_bytes += written as u64;
            while let Some(piece) = self.outbound.pop_front_if(|piece| piece.len() <= written) {
                written -= piece.len();
            }
            self.outbound.front_mut().into_iter().for_each(|piece| piece.advance(written));
        }
        Ok(())
    }

    /// Without its length. Reads the socket at most once for each time that it became readable.
    pub fn next_frame(&mut self) -> io::Result<Option<Bytes>> {
        loop {
            let size = self.inbound.first_chunk().map_or(0, |size| u32::from_be_bytes(*size));
            let end = 4 + size as usize;
            if end > MAX_FRAME_BYTES {
                return Err(ErrorKind::InvalidData.into());
            }
            if self.inbound.len() >= end {
                return Ok(Some(self.inbound.split_to(end).freeze().slice(4..)));
            }
            if !std::mem::take(&mut self.is_readable) {
                return Ok(None);
            }
            self.receive(end - self.inbound.len())?;
        }
    }

    fn receive(&mut self, missing: usize) -> io::Result<()> {
        // Between frames, going back to the start of the buffer keeps it in the cache.
        if self.inbound.is_empty() {
            let _ = self.inbound.try_reclaim(self.inbound.capacity() + 1);
        }
        self.inbound.reserve(missing.max(LEAST_ROOM));
        let received = SockRef::from(&self.stream).recv(self.inbound.spare_capacity_mut());
        match unless_blocked(received)? {
            Some(0) => return Err(ErrorKind::UnexpectedEof.into()),
            // SAFETY: `recv` has filled that many bytes at the start of the spare capacity.
            Some(count) => unsafe { self.inbound.set_len(self.inbound.len() + count) },
            None => {}
        }
        Ok(())
    }
}

fn unless_blocked(outcome: io::Result<usize>) -> io::Result<Option<usize>> {
    match outcome {
        Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(None),
        outcome => outcome.map(Some),
    }
}
