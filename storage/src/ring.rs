//! Carries a log's [`Write`] through io_uring: one `writev`, resumed if short, then any fdatasync.

use std::io;

use io_uring::{opcode, squeue, types};
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

use crate::disk::Syncing;
use crate::log::{Write, WriteError};

/// The writes in flight on one ring, each with its owner's token.
///
/// The kernel reads memory that this value owns. Each entry passed to `submit` must reach the ring
/// with its tag, and its completion must be passed to [`complete`](Self::complete). Writes that are
/// still in flight when this value is dropped are leaked.
pub struct RingWrites<T>(SlotMap<DefaultKey, InFlight<T>>);

struct InFlight<T> {
    token: T,
    write: Write,
    /// The bytes left to write, as pointers into the heap memory of `write.batches`.
    iovecs: Vec<libc::iovec>,
    position: u64,
    _syncing: Option<Syncing>,
}

pub type Completed<T> = (T, Write, Result<(), WriteError>);

impl<T> Default for RingWrites<T> {
    fn default() -> Self {
        Self(SlotMap::new())
    }
}

impl<T> Drop for RingWrites<T> {
    fn drop(&mut self) {
        self.0.drain().for_each(std::mem::forget);
    }
}

impl<T> RingWrites<T> {
    /// Starts a write. Tags fit in 62 bits, which leaves two bits for the ring's owner.
    pub fn start(&mut self, token: T, write: Write, mut submit: impl FnMut(squeue::Entry, u64)) {
        let mut iovecs = Vec::with_capacity(write.batches.len() * 2);
        for part in write.parts() {
            iovecs.push(libc::iovec { iov_base: part.as_ptr() as _, iov_len: part.len() });
        }
        let (position, _syncing) = (write.position, write.sync.then(Syncing::begin));
        let flight = InFlight { token, write, iovecs, position, _syncing };
        let entry = flight.next_entry();
        submit(entry, tag(self.0.insert(flight)));
    }

    /// The token of the write with this tag, if that write has reached its fdatasync.
    pub fn syncing(&self, tag: u64) -> Option<&T> {
        self.0.get(key(tag)).filter(|flight| flight.iovecs.is_empty()).map(|flight| &flight.token)
    }

    /// Handles an entry's result, and returns the write if the entry was its last step.
    pub fn complete(
        &mut self,
        tag: u64,
        result: i32,
        mut submit: impl FnMut(squeue::Entry, u64),
    ) -> Option<Completed<T>> {
        let key = key(tag);
        let flight = &mut self.0[key];
        let was_syncing = flight.iovecs.is_empty();
        let failure = if was_syncing { WriteError::Sync } else { WriteError::Write };
        let outcome = match result {
            ..0 if -result == libc::EINTR || -result == libc::EAGAIN => None,
            ..0 => Some(Err(failure(io::Error::from_raw_os_error(-result)))),
            _ if was_syncing => Some(Ok(())),
            0 => Some(Err(failure(io::ErrorKind::WriteZero.into()))),
            _ => {
                flight.advance(result as usize);
                (flight.iovecs.is_empty() && !flight.write.sync).then_some(Ok(()))
            }
        };
        let Some(outcome) = outcome else {
            submit(flight.next_entry(), tag);
            return None;
        };
        self.0.remove(key).map(|flight| (flight.token, flight.write, outcome))
    }
}

/// Packs a key's version above its slot. There are far fewer than 2^30 slots.
fn tag(key: DefaultKey) -> u64 {
    let key = key.data().as_ffi();
    (key >> 32) << 30 | key & 0x3fff_ffff
}

fn key(tag: u64) -> DefaultKey {
    KeyData::from_ffi((tag >> 30) << 32 | tag & 0x3fff_ffff).into()
}

impl<T> InFlight<T> {
    fn next_entry(&self) -> squeue::Entry {
        let file = types::Fd(self.write.descriptor());
        if self.iovecs.is_empty() {
            return opcode::Fsync::new(file).flags(types::FsyncFlags::DATASYNC).build();
        }
        let (iovecs, count) = (self.iovecs.as_ptr(), self.iovecs.len() as u32);
        opcode::Writev::new(file, iovecs, count).offset(self.position).build()
    }

    fn advance(&mut self, mut written: usize) {
        self.position += written as u64;
        self.iovecs.retain_mut(|iovec| {
            let taken = written.min(iovec.iov_len);
            written -= taken;
            iovec.iov_base = iovec.iov_base.wrapping_byte_add(taken);
            iovec.iov_len -= taken;
            iovec.iov_len > 0
        });
    }
}

#[cfg(test)]
mod tests {
    use penstock_core::Codec;
    use penstock_core::batch::BatchBuilder;

    use super::*;
    use crate::disk::{Access, Disk, RealDisk};

    #[test]
    fn a_short_write_resumes_where_it_stopped_and_the_sync_comes_last() {
        let dir = tempfile::tempdir().unwrap();
        let file = RealDisk.open(&dir.path().join("log"), Access::Create).unwrap();
        let batch = BatchBuilder::default().record(1, None, Some(b"value")).build(Codec::None);
        let size = batch.size() as i32;
        let write = Write {
            file,
            position: 7,
            batches: vec![batch],
            sync: true,
            is_beside_sync: false,
            writeback: None,
            allocation: None,
        };
        let (mut writes, mut entries) = (RingWrites::default(), Vec::new());
        writes.start("token", write, |entry, tag| entries.push((entry.get_opcode(), tag)));
        let tag = entries[0].1;
        let mut note = |entry: squeue::Entry, tag| entries.push((entry.get_opcode(), tag));

        assert!(writes.complete(tag, 63, &mut note).is_none());
        let flight = &writes.0[key(tag)];
        let rest = &flight.write.batches[0].records[2..];
        let iovecs: Vec<_> = flight.iovecs.iter().map(|v| (v.iov_base.addr(), v.iov_len)).collect();
        assert_eq!((flight.position, iovecs), (70, vec![(rest.as_ptr().addr(), rest.len())]));

        assert!(writes.complete(tag, size - 63, &mut note).is_none());
        let (token, _, outcome) = writes.complete(tag, -libc::EIO, &mut note).unwrap();
        assert!(token == "token" && matches!(outcome, Err(WriteError::Sync(_))));
        let opcodes = [opcode::Writev::CODE, opcode::Writev::CODE, opcode::Fsync::CODE];
        assert_eq!(entries, opcodes.map(|code| (u32::from(code), tag)));
    }
}
