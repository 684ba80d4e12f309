//! Splits a socket's bytes into length-prefixed frames.
//!
//! A request's length alone reserves nothing: its buffer grows with the bytes that have come, or
//! starts at the size of the connection's last frame. An idle connection holds no buffer.

use std::collections::VecDeque;
use std::io;
use std::net::TcpStream;

use bytes::{Buf, Bytes};
use penstock_protocol::frame::{self, PREFIX_BYTES};

use crate::CloseCause;
use crate::buffers::{Buffer, LARGEST_KEPT, Pool, SMALLEST, capacity_for};
use crate::tls::Tls;

/// Small frames are read this many bytes at a time.
const READ_BYTES: usize = 128 << 10;
/// A frame above this size is read on its own, so that the next frame need not be moved.
const LARGE_FRAME: usize = 32 << 10;
const GROWTH: usize = 8;
/// A response up to this size gets its whole buffer at once.
const TRUSTED_RESPONSE: usize = 16 << 20;

pub(crate) struct Inbound {
    pub frames: VecDeque<Bytes>,
    /// The start of the next frame.
    partial: Option<Buffer>,
    /// The size of the last whole frame, with its prefix.
    last_frame: usize,
    /// On a connection that carries responses, the size of the largest recent one. The next response
    /// starts in a buffer of that size, so that it is seldom copied to a larger one.
    largest_response: Option<usize>,
}

pub(crate) struct Received {
    pub bytes: usize,
    /// True if the socket had no more to read.
    pub drained: bool,
}

impl Inbound {
    pub fn new(carries_responses: bool) -> Self {
        let largest_response = carries_responses.then_some(0);
        Self { frames: VecDeque::new(), partial: None, last_frame: 0, largest_response }
    }

    /// Copies the partial frame into a buffer of `pool`.
    pub fn change_pool(&mut self, pool: &mut Pool) -> Result<(), CloseCause> {
        let copy = self.partial.take().map(|old| lend(pool, old.bytes.len(), &old.bytes));
        self.partial = copy.transpose()?;
        Ok(())
    }

    fn started(&self) -> &[u8] {
        self.partial.as_ref().map_or(&[], |partial| &partial.bytes)
    }

    /// The memory held by a frame that has not all come.
    pub fn partial_bytes(&self) -> usize {
        self.partial.as_ref().map_or(0, Buffer::capacity)
    }

    /// The size of the frame now arriving, once its prefix has come.
    pub fn frame_size(&self) -> Option<usize> {
        frame::size(self.started())
    }

    /// How many bytes the buffer should hold after the next read.
    pub fn target(&self) -> usize {
        self.target_after(self.started())
    }

    fn target_after(&self, started: &[u8]) -> usize {
        match frame::size(started) {
            Some(size @ READ_BYTES..=TRUSTED_RESPONSE) if self.largest_response.is_some() => {
                size + PREFIX_BYTES
            }
            None if let Some(largest) = self.largest_response => {
                capacity_for(largest.clamp(READ_BYTES, LARGEST_KEPT))
            }
            Some(size) if size > LARGE_FRAME => {
                let backed = capacity_for(self.last_frame + PREFIX_BYTES).max(READ_BYTES);
                let backed = match self.partial_bytes() {
                    capacity if capacity > started.len() => backed.max(capacity),
                    _ => backed.max(started.len() * GROWTH),
                };
                backed.min(size + PREFIX_BYTES)
            }
            None if self.last_frame > LARGE_FRAME => (self.last_frame + PREFIX_BYTES).min(2 << 20),
            _ => READ_BYTES,
        }
    }

    /// A target that needs no more memory than a connection is always allowed.
    pub fn minimal_target(&self) -> Option<usize> {
        let room = self.partial_bytes().max(SMALLEST);
        (self.started().len() < room).then(|| room.min(self.target()))
    }

    /// Reads once, until the buffer holds at most `target` bytes. TLS comes with its scratch buffer.
    pub fn receive(
        &mut self,
        socket: &TcpStream,
        tls: Option<(&mut Tls, &mut [u8])>,
        pool: &mut Pool,
        target: usize,
        max_frame_bytes: usize,
    ) -> Result<Received, CloseCause> {
        let mut buffer = match self.partial.take() {
            Some(partial) if partial.capacity() >= target => partial,
            other => lend(pool, target, other.as_ref().map_or(&[], |partial| &partial.bytes))?,
        };
        let room = target - buffer.bytes.len();
        let bytes = match tls {
            Some((tls, scratch)) => tls.read(socket, scratch, &mut buffer.bytes, room)?,
            None => read(socket, &mut buffer.bytes, room)?,
        };
        let drained = bytes < room;
        self.split(buffer, pool, drained, max_frame_bytes)?;
        Ok(Received { bytes, drained })
    }

    fn split(
        &mut self,
        mut buffer: Buffer,
        pool: &mut Pool,
        drained: bool,
        max_frame_bytes: usize,
    ) -> Result<(), CloseCause> {
        let (mut whole, mut oversized) = (0, None);
        while let Some(size) = frame::size(&buffer.bytes[whole..]) {
            if size - PREFIX_BYTES > max_frame_bytes {
                oversized = Some(size - PREFIX_BYTES);
            }
            if oversized.is_some() || whole + size > buffer.bytes.len() {
                break;
            }
            (whole, self.last_frame) = (whole + size, size);
            self.largest_response = self.largest_response.map(|it| size.max(it - it / 16));
        }
        let rest = &buffer.bytes[whole..];
        if whole == 0 {
            let backed = (rest.len() * GROWTH).max(self.last_frame + PREFIX_BYTES);
            self.partial = match rest.len() {
                0 => None,
                _ if self.largest_response.is_some() => Some(buffer),
                _ if capacity_for(backed) >= buffer.capacity() => Some(buffer),
                size => Some(lend(pool, size, rest)?),
            };
        } else {
            if !rest.is_empty() {
                let size = if drained { rest.len() } else { self.target_after(rest) };
                self.partial = Some(lend(pool, size.min(2 << 20).max(rest.len()), rest)?);
            }
            // A few bytes must not hold a large buffer for as long as their request takes.
            if whole <= SMALLEST && buffer.capacity() > SMALLEST {
                buffer = lend(pool, whole, &buffer.bytes[..whole])?;
            }
            buffer.bytes.truncate(whole);
            let mut frames = buffer.freeze();
            while let Some(size) = frame::size(&frames) {
                frames.advance(PREFIX_BYTES);
                self.frames.push_back(frames.split_to(size - PREFIX_BYTES));
            }
        }
        let limit = max_frame_bytes;
        oversized.map_or(Ok(()), |size| Err(CloseCause::Oversized { size, limit }))
    }
}

/// Adds at most `room` bytes, which the buffer has to spare.
fn read(socket: &TcpStream, buffer: &mut Vec<u8>, room: usize) -> Result<usize, CloseCause> {
    let spare = &mut buffer.spare_capacity_mut()[..room];
    let bytes = match socket2::SockRef::from(socket).recv(spare) {
        Ok(0) => return Err(CloseCause::Hangup),
        Ok(bytes) => bytes,
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
        Err(error) => return Err(CloseCause::Io(error)),
    };
    // SAFETY: the kernel has just written that many bytes at the start of the spare capacity.
    unsafe { buffer.set_len(buffer.len() + bytes) };
    Ok(bytes)
}

fn lend(pool: &mut Pool, size: usize, contents: &[u8]) -> Result<Buffer, CloseCause> {
    pool.lend(size, contents).ok_or(CloseCause::Io(io::ErrorKind::OutOfMemory.into()))
}
