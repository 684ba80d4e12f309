//! A connection's unsent bytes: some in memory, some in files.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::os::fd::RawFd;

use bytes::{Buf, Bytes};
use smallvec::SmallVec;

use crate::FileSender;
use crate::file_sender::read_range;
use crate::tls::Tls;

/// The kernel takes 1024 iovecs in one call. A chunk that starts below this many ends within that.
const MAX_IOVECS: usize = 512;
/// After sending this many bytes, a connection lets the other connections have their turn.
const BYTES_PER_TURN: usize = 4 << 20;
const SEALED_BYTES_PER_TURN: usize = 1 << 20;
const BULK_BYTES_PER_TURN: usize = 256 << 10;

pub enum Chunk<F> {
    Memory(Bytes),
    /// `file` keeps `descriptor` open.
    File {
        file: F,
        descriptor: RawFd,
        position: u64,
        size: usize,
        /// Whether the reader lags far behind, and so gets small steps that delay nobody else.
        is_bulk: bool,
        /// At least the same bytes, if they are in memory as well. They are used only in the next
        /// flush, so that a slow reader holds no memory.
        in_memory: Vec<Bytes>,
    },
}

impl<F> Chunk<F> {
    /// The bytes to send, unless they must come from the file.
    fn parts(&self) -> Option<&[Bytes]> {
        match self {
            Self::Memory(bytes) => Some(std::slice::from_ref(bytes)),
            Self::File { in_memory, .. } => Some(&in_memory[..]).filter(|it| !it.is_empty()),
        }
    }

    fn size(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::File { size, .. } => *size,
        }
    }
}

/// For each file that queued ranges hold open, the number of those ranges.
#[derive(Default)]
pub(crate) struct Pinned(foldhash::HashMap<RawFd, usize>);

impl Pinned {
    pub fn files(&self) -> usize {
        self.0.len()
    }

    fn hold<F>(&mut self, chunk: &Chunk<F>) {
        if let Chunk::File { descriptor, .. } = chunk {
            *self.0.entry(*descriptor).or_default() += 1;
        }
    }

    fn release<F>(&mut self, chunk: &Chunk<F>) {
        if let Chunk::File { descriptor, .. } = chunk
            && let Some(ranges) = self.0.get_mut(descriptor)
        {
            *ranges -= 1;
            if *ranges == 0 {
                self.0.remove(descriptor);
            }
        }
    }
}

pub(crate) struct Outbound<F> {
    chunks: VecDeque<Chunk<F>>,
    pub unsent_bytes: usize,
    /// How many of the unsent bytes are held in memory.
    pub memory_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flushed {
    All,
    UntilSocketFull,
    ForThisTurn,
}

impl<F> Outbound<F> {
    pub fn new() -> Self {
        Self { chunks: VecDeque::new(), unsent_bytes: 0, memory_bytes: 0 }
    }

    pub fn holds_files(&self) -> bool {
        self.unsent_bytes > self.memory_bytes
    }

    /// Frees the copies in memory of the ranges that a flush has left.
    pub fn drop_copies(&mut self) {
        for chunk in &mut self.chunks {
            if let Chunk::File { in_memory, .. } = chunk {
                in_memory.clear();
            }
        }
    }

    /// Counts the queued ranges, which another reactor has [abandoned](Self::abandon).
    pub fn pin(&self, pinned: &mut Pinned) {
        self.chunks.iter().for_each(|chunk| pinned.hold(chunk));
    }

    /// Releases the queued ranges. Call this before dropping output that was not sent.
    pub fn abandon(&self, pinned: &mut Pinned) {
        self.chunks.iter().for_each(|chunk| pinned.release(chunk));
    }

    pub fn push(&mut self, chunk: Chunk<F>, pinned: &mut Pinned) {
        if chunk.size() > 0 {
            self.unsent_bytes += chunk.size();
            if let Chunk::Memory(bytes) = &chunk {
                self.memory_bytes += bytes.len();
            }
            pinned.hold(&chunk);
            self.chunks.push_back(chunk);
        }
    }

    /// `sendfile` pushes a packet at the end of each range, and wakes the peer for it. So the socket
    /// is corked while anything follows a range.
    pub fn flush(
        &mut self,
        socket: &TcpStream,
        files: &mut FileSender,
        pinned: &mut Pinned,
    ) -> io::Result<Flushed> {
        let is_range = |chunk: &Chunk<F>| chunk.parts().is_none();
        if !(self.holds_files() && self.chunks.iter().rev().skip(1).any(is_range)) {
            return self.send_chunks(socket, files, pinned);
        }
        let options = socket2::SockRef::from(socket);
        options.set_tcp_cork(true)?;
        let flushed = self.send_chunks(socket, files, pinned)?;
        options.set_tcp_cork(false).map(|()| flushed)
    }

    fn send_chunks(
        &mut self,
        socket: &TcpStream,
        files: &mut FileSender,
        pinned: &mut Pinned,
    ) -> io::Result<Flushed> {
        let before = self.unsent_bytes;
        while let Some(first) = self.chunks.front() {
            let is_bulk = matches!(first, Chunk::File { is_bulk: true, .. });
            let limit = if is_bulk { BULK_BYTES_PER_TURN } else { BYTES_PER_TURN };
            if before - self.unsent_bytes >= limit {
                return Ok(Flushed::ForThisTurn);
            }
            let sent = match *first {
                Chunk::File { descriptor, position, size, .. } if first.parts().is_none() => {
                    files.send(socket, descriptor, position, size.min(limit))
                }
                _ => self.send_memory(socket),
            };
            match sent {
                Ok(sent) => self.advance(sent, pinned),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Ok(Flushed::UntilSocketFull);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Flushed::All)
    }

    /// Flushes through TLS, which copies a piece at a time into `scratch` to encrypt it.
    pub fn flush_tls(
        &mut self,
        socket: &TcpStream,
        tls: &mut Tls,
        scratch: &mut [u8],
        pinned: &mut Pinned,
    ) -> io::Result<Flushed> {
        let before = self.unsent_bytes;
        while tls.send(socket)? {
            let limit = match self.chunks.front() {
                None => return Ok(Flushed::All),
                Some(Chunk::File { is_bulk: true, .. }) => BULK_BYTES_PER_TURN,
                Some(_) => SEALED_BYTES_PER_TURN,
            };
            if before - self.unsent_bytes >= limit {
                return Ok(Flushed::ForThisTurn);
            }
            let mut filled = 0;
            while let Some(first) = self.chunks.front().filter(|_| filled < scratch.len()) {
                let end = scratch.len().min(filled + first.size());
                let room = &mut scratch[filled..end];
                let taken = match first {
                    Chunk::Memory(bytes) => io::Read::read(&mut &bytes[..], room)?,
                    Chunk::File { in_memory, .. } if !in_memory.is_empty() => {
                        let mut rest = &mut room[..];
                        in_memory
                            .iter()
                            .try_for_each(|it| io::Write::write(&mut rest, it).map(drop))?;
                        room.len()
                    }
                    Chunk::File { descriptor, position, .. } => {
                        read_range(*descriptor, *position, room)?
                    }
                };
                self.advance(taken, pinned);
                filled += taken;
            }
            tls.encrypt(&scratch[..filled])?;
        }
        Ok(Flushed::UntilSocketFull)
    }

    fn send_memory(&self, socket: &TcpStream) -> io::Result<usize> {
        let (mut slices, mut count) = (SmallVec::<[_; 16]>::new(), 0);
        for chunk in &self.chunks {
            let Some(parts) = chunk.parts().filter(|_| slices.len() < MAX_IOVECS) else { break };
            let mut left = chunk.size();
            for part in parts {
                let taken = part.len().min(left);
                slices.push(IoSlice::new(&part[..taken]));
                left -= taken;
            }
            count += 1;
        }
        let more = if count < self.chunks.len() { libc::MSG_MORE } else { 0 };
        let (socket, flags) = (socket2::SockRef::from(socket), libc::MSG_NOSIGNAL | more);
        match &slices[..] {
            [only] => socket.send_with_flags(only, flags),
            several => socket.send_vectored_with_flags(several, flags),
        }
    }

    fn advance(&mut self, mut sent: usize, pinned: &mut Pinned) {
        self.unsent_bytes -= sent;
        while sent > 0 {
            let first = self.chunks.front_mut().expect("no more was sent than was queued");
            let taken = sent.min(first.size());
            match first {
                Chunk::Memory(bytes) => {
                    bytes.advance(taken);
                    self.memory_bytes -= taken;
                }
                Chunk::File { position, size, in_memory, .. } => {
                    in_memory.clear();
                    (*position, *size) = (*position + taken as u64, *size - taken);
                }
            }
            sent -= taken;
            if first.size() == 0 {
                pinned.release(first);
                self.chunks.pop_front();
            }
        }
    }
}
