//! An in-memory disk for tests and the simulator, which can lose whatever was not synced.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::RawFd;
use std::path::{Component, Path};
use std::sync::{Arc, Mutex, MutexGuard};

use rangemap::RangeSet;

use super::{Access, Disk, DiskFile, File, SECTOR_BYTES, Space};
use crate::{AtPath, Result};

/// The smallest hole that a power loss leaves. A hole starts where a sector's last write to the
/// device ended, and ends with a sector. A hole of only a few bytes could change just a batch's
/// leader epoch, which no checksum covers.
const MIN_HOLE_BYTES: usize = 32;

/// An in-memory disk. Clones share the same files.
#[derive(Clone, Debug)]
pub struct MemoryDisk(Arc<Mutex<State>>);

#[derive(Clone, Debug, Default)]
struct State {
    /// The contents of every file. None is ever freed, so unlinked files stay readable.
    files: Vec<Contents>,
    /// Every directory, starting with the root.
    dirs: Vec<Directory>,
    /// How many more changes succeed, or `None` for no limit.
    changes_left: Option<u64>,
    cold: bool,
    /// Whether a non-blocking read of evicted bytes gets them from the device instead of failing.
    answers_at_once: bool,
    device_reads: u64,
    /// Whether the next sync that has bytes to write fails.
    fails_sync: bool,
}

#[derive(Clone, Copy, Debug)]
enum Inode {
    File(usize),
    Dir(usize),
}

#[derive(Clone, Debug, Default)]
struct Contents {
    current: Vec<u8>,
    synced: Vec<u8>,
    /// How many leading bytes `current` and `synced` have in common.
    agreed: usize,
    /// The bytes, by position, where the device differs from the page cache.
    on_device: BTreeMap<usize, u8>,
    /// Bytes that are not in the page cache.
    evicted: RangeSet<usize>,
    /// Whether the file's cached pages have been used since the last [`MemoryDisk::evict_idle`].
    is_used: bool,
}

type Entries = BTreeMap<String, Inode>;

#[derive(Clone, Debug, Default)]
struct Directory {
    current: Entries,
    /// The entries before each change since the last sync. A crash may revert to any of these sets.
    earlier: Vec<Entries>,
}

#[derive(Debug)]
struct MemoryFile {
    disk: MemoryDisk,
    inode: usize,
}

impl Default for MemoryDisk {
    fn default() -> Self {
        let state = State { dirs: vec![Directory::default()], ..State::default() };
        Self(Arc::new(Mutex::new(state)))
    }
}

impl MemoryDisk {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no thread panics with the lock")
    }

    /// Returns an independent copy of the disk, with the same data unsynced.
    pub fn fork(&self) -> Self {
        Self(Arc::new(Mutex::new(self.state().clone())))
    }

    /// Lets `changes` more writes, syncs and directory changes succeed, and fails all later ones. A
    /// failing write stores its first half. `None` stops the failures.
    pub fn fail_after(&self, changes: Option<u64>) {
        self.state().changes_left = changes;
    }

    /// Fails the next sync of a file with unsynced bytes, the way Linux does: the bytes stay in the
    /// page cache, never reach the device, and are not written by a later sync.
    pub fn fail_next_sync(&self, fails: bool) {
        self.state().fails_sync = fails;
    }

    /// Flips bits of a synced byte on the device. The page cache keeps the correct byte until
    /// eviction. Returns false if there is no such byte.
    pub fn flip(&self, path: &Path, position: usize, mask: u8) -> bool {
        let mut state = self.state();
        let Ok((.., Some(Inode::File(inode)))) = state.entry(path) else { return false };
        let file = &mut state.files[inode];
        if position < file.agreed {
            *file.on_device.entry(position).or_insert(file.current[position]) ^= mask;
        }
        position < file.agreed
    }

    /// Evicts the synced bytes of each file that has not been used since the last call.
    pub fn evict_idle(&self) {
        for file in &mut self.state().files {
            if !std::mem::take(&mut file.is_used) {
                file.evict(0..file.agreed);
            }
        }
    }

    /// Whether the page cache differs from the device for any file that is still linked.
    pub fn has_stale_cache(&self) -> bool {
        let state = self.state();
        let mut inodes = state.dirs.iter().flat_map(|dir| dir.current.values());
        inodes.any(|it| matches!(it, Inode::File(at) if !state.files[*at].on_device.is_empty()))
    }

    /// Returns a file's contents as the device has them, or will have them after a sync.
    pub fn on_device(&self, path: &Path) -> Option<Vec<u8>> {
        let state = self.state();
        let Ok((.., Some(Inode::File(inode)))) = state.entry(path) else { return None };
        let file = &state.files[inode];
        let mut contents = file.current.clone();
        file.on_device.iter().for_each(|(at, byte)| contents[*at] = *byte);
        Some(contents)
    }

    /// Sets whether the disk behaves as if nothing were in the page cache.
    pub fn set_cold(&self, cold: bool) {
        self.state().cold = cold;
    }

    /// Makes the device answer non-blocking reads before they would fail with `WouldBlock`.
    pub fn answer_at_once(&self) {
        self.state().answers_at_once = true;
    }

    /// Simulates a power loss. Synced data stays, and any other data may be kept, lost or zeroed.
    pub fn lose_power(&self, rng: &mut fastrand::Rng) {
        let mut state = self.state();
        (state.changes_left, state.fails_sync) = (None, false);
        state.files.iter_mut().for_each(|file| file.lose_power(rng));
        for dir in &mut state.dirs {
            let kept = rng.usize(..=dir.earlier.len());
            if let Some(entries) = std::mem::take(&mut dir.earlier).into_iter().nth(kept) {
                dir.current = entries;
            }
        }
    }
}

impl Contents {
    fn sync(&mut self) {
        self.synced.truncate(self.agreed);
        self.synced.extend_from_slice(&self.current[self.agreed..]);
        self.agreed = self.current.len();
    }

    /// Marks the unsynced bytes clean without writing them.
    fn fail_sync(&mut self) {
        let old = |at: usize| (at, self.synced.get(at).copied().unwrap_or(0));
        let lost: Vec<_> = (self.agreed..self.current.len()).map(old).collect();
        lost.into_iter().for_each(|(at, byte)| _ = self.on_device.entry(at).or_insert(byte));
        self.sync();
    }

    fn evict(&mut self, range: Range<usize>) {
        for (at, byte) in self.on_device.extract_if(range.clone(), |_, _| true) {
            self.current[at] = byte;
            self.synced.get_mut(at).into_iter().for_each(|synced| *synced = byte);
        }
        self.evicted.extend((!range.is_empty()).then_some(range));
    }

    /// Marks a range as cached, and returns the parts that were not cached before.
    fn mark_cached(&mut self, range: Range<usize>) -> Vec<Range<usize>> {
        self.is_used = true;
        if range.is_empty() || self.evicted.is_empty() {
            return Vec::new();
        }
        let overlapping = self.evicted.overlapping(&range);
        let loaded_ranges = overlapping.map(|it| it.start.max(range.start)..it.end.min(range.end));
        let loaded_ranges = loaded_ranges.collect();
        self.evicted.remove(range);
        loaded_ranges
    }

    /// Marks a range as dirty. The device keeps its old bytes until the next sync.
    fn dirty(&mut self, range: Range<usize>) {
        self.agreed = self.agreed.min(range.start);
        for (at, byte) in self.on_device.extract_if(range.clone(), |_, _| true) {
            self.synced.get_mut(at).into_iter().for_each(|synced| *synced = byte);
        }
        self.mark_cached(range);
    }

    fn lose_power(&mut self, rng: &mut fastrand::Rng) {
        self.evict(0..self.current.len());
        self.evicted.clear();
        let (from, to) = (self.agreed, self.current.len());
        if from == to && from == self.synced.len() {
            return;
        }
        let torn_at = rng.usize(from..=to);
        match rng.u8(..4) {
            0 => self.current.clone_from(&self.synced),
            1 => {
                self.current.truncate(torn_at);
                self.current.extend_from_slice(self.synced.get(torn_at..).unwrap_or_default());
            }
            2 => {
                let end = rng.usize(torn_at..=to).max(torn_at + MIN_HOLE_BYTES);
                (torn_at..end.next_multiple_of(SECTOR_BYTES).min(to))
                    .for_each(|at| self.current[at] = self.synced.get(at).copied().unwrap_or(0));
            }
            _ => {}
        }
        self.sync();
    }
}

impl Directory {
    fn change(&mut self) -> &mut Entries {
        self.earlier.push(self.current.clone());
        &mut self.current
    }
}

fn names(path: &Path) -> impl Iterator<Item = &str> {
    path.components().filter_map(|part| match part {
        Component::Normal(name) => name.to_str(),
        _ => None,
    })
}

impl State {
    fn spend_change(&mut self) -> io::Result<()> {
        match &mut self.changes_left {
            Some(0) => return Err(ErrorKind::StorageFull.into()),
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(())
    }

    fn dir(&self, path: &Path) -> io::Result<usize> {
        names(path).try_fold(0, |dir, name| match self.dirs[dir].current.get(name) {
            Some(Inode::Dir(child)) => Ok(*child),
            Some(Inode::File(_)) => Err(ErrorKind::NotADirectory.into()),
            None => Err(ErrorKind::NotFound.into()),
        })
    }

    fn entry<'a>(&self, path: &'a Path) -> io::Result<(usize, &'a str, Option<Inode>)> {
        let dir = self.dir(super::parent(path))?;
        let name = names(path).last().ok_or(ErrorKind::InvalidInput)?;
        Ok((dir, name, self.dirs[dir].current.get(name).copied()))
    }
}

impl Disk for MemoryDisk {
    fn open(&self, path: &Path, access: Access) -> Result<File> {
        let mut state = self.state();
        let inode = match state.entry(path).at("open", path)? {
            (_, _, Some(Inode::File(inode))) => inode,
            (_, _, Some(Inode::Dir(_))) => {
                return Err(ErrorKind::IsADirectory.into()).at("open", path);
            }
            (dir, name, None) if access == Access::Create => {
                state.spend_change().at("open", path)?;
                let inode = state.files.len();
                state.files.push(Contents::default());
                state.dirs[dir].change().insert(name.into(), Inode::File(inode));
                inode
            }
            _ => return Err(ErrorKind::NotFound.into()).at("open", path),
        };
        Ok(Arc::new(MemoryFile { disk: self.clone(), inode }))
    }

    fn list(&self, dir: &Path) -> Result<Vec<String>> {
        let state = self.state();
        Ok(state.dirs[state.dir(dir).at("list", dir)?].current.keys().cloned().collect())
    }

    fn create_dir(&self, path: &Path) -> Result<()> {
        let mut state = self.state();
        let mut dir = 0;
        for name in names(path) {
            dir = match state.dirs[dir].current.get(name) {
                Some(Inode::Dir(child)) => *child,
                Some(Inode::File(_)) => {
                    return Err(ErrorKind::NotADirectory.into()).at("create", path);
                }
                None => {
                    state.spend_change().at("create", path)?;
                    let child = state.dirs.len();
                    state.dirs.push(Directory::default());
                    state.dirs[dir].change().insert(name.into(), Inode::Dir(child));
                    child
                }
            };
        }
        Ok(())
    }

    fn remove(&self, path: &Path) -> Result<()> {
        let mut state = self.state();
        if let Ok((dir, name, Some(_))) = state.entry(path) {
            state.spend_change().at("remove", path)?;
            state.dirs[dir].change().remove(name);
        }
        Ok(())
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let mut state = self.state();
        let (dir, old, inode) = state.entry(from).at("rename", from)?;
        let inode = inode.ok_or(ErrorKind::NotFound.into()).at("rename", from)?;
        let (target_dir, new, replaced) = state.entry(to).at("rename", from)?;
        assert_eq!(dir, target_dir, "a rename stays within its directory");
        if let Some(Inode::Dir(_)) = replaced {
            return Err(ErrorKind::DirectoryNotEmpty.into()).at("rename", from);
        }
        state.spend_change().at("rename", from)?;
        let entries = state.dirs[dir].change();
        entries.remove(old);
        entries.insert(new.into(), inode);
        Ok(())
    }

    fn sync_dir(&self, path: &Path) -> Result<()> {
        let mut state = self.state();
        let dir = state.dir(path).at("open", path)?;
        state.spend_change().synced(path)?;
        state.dirs[dir].earlier.clear();
        Ok(())
    }

    fn space(&self, _: &Path) -> Result<Space> {
        Ok(Space { total_bytes: i64::MAX as u64, free_bytes: i64::MAX as u64 })
    }

    fn sync_filesystem(&self, path: &Path) -> Result<()> {
        let mut state = self.state();
        state.spend_change().synced(path)?;
        state.files.iter_mut().for_each(Contents::sync);
        state.dirs.iter_mut().for_each(|dir| dir.earlier.clear());
        Ok(())
    }
}

impl DiskFile for MemoryFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.state().files[self.inode].current.len() as u64)
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let file = &mut self.disk.state().files[self.inode];
        let range = position as usize..position as usize + buffer.len();
        buffer.copy_from_slice(file.current.get(range.clone()).ok_or(ErrorKind::UnexpectedEof)?);
        file.mark_cached(range);
        Ok(())
    }

    fn read_direct(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let file = &self.disk.state().files[self.inode];
        let range = position as usize..position as usize + buffer.len();
        buffer.copy_from_slice(file.current.get(range.clone()).ok_or(ErrorKind::UnexpectedEof)?);
        file.on_device.range(range).for_each(|(at, byte)| buffer[at - position as usize] = *byte);
        Ok(())
    }

    fn evict(&self, range: Range<u64>) {
        let file = &mut self.disk.state().files[self.inode];
        file.evict((range.start as usize).min(file.agreed)..(range.end as usize).min(file.agreed));
    }

    fn read_cached(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let mut state = self.disk.state();
        let range = position as usize..position as usize + buffer.len().max(1);
        if state.cold || state.files[self.inode].evicted.overlaps(&range) {
            state.device_reads += 1;
            if !state.answers_at_once {
                return Err(ErrorKind::WouldBlock.into());
            }
        }
        drop(state);
        self.read_at(buffer, position)
    }

    fn device_reads(&self) -> u64 {
        self.disk.state().device_reads
    }

    fn warm(&self, position: u64, size: usize) -> io::Result<super::Warmed> {
        self.read_at(&mut [], position + size as u64)?;
        let (mut state, range) = (self.disk.state(), position as usize..position as usize + size);
        let is_cold = state.cold && size > 0;
        let file = &mut state.files[self.inode];
        let wide = |it: &Range<usize>| it.start as u64..it.end as u64;
        let loaded_ranges = file.mark_cached(range.clone());
        let loaded_ranges =
            if is_cold { vec![wide(&range)] } else { loaded_ranges.iter().map(wide).collect() };
        let missing = file.evicted.iter().filter(|run| run.start >= range.end).map(wide).collect();
        Ok(super::Warmed { checked: position..file.current.len() as u64, missing, loaded_ranges })
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        let mut state = self.disk.state();
        let outcome = state.spend_change();
        let bytes = if outcome.is_ok() { bytes } else { &bytes[..bytes.len() / 2] };
        let (file, start) = (&mut state.files[self.inode], position as usize);
        if !bytes.is_empty() {
            file.dirty(start..start + bytes.len());
            file.current.resize(file.current.len().max(start + bytes.len()), 0);
            file.current[start..start + bytes.len()].copy_from_slice(bytes);
        }
        outcome
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        let mut state = self.disk.state();
        state.spend_change()?;
        let file = &mut state.files[self.inode];
        file.dirty(size as usize..file.current.len().max(size as usize));
        file.current.resize(size as usize, 0);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.disk.state();
        state.spend_change()?;
        let State { files, fails_sync, .. } = &mut *state;
        let file = &mut files[self.inode];
        if file.agreed < file.current.len() && std::mem::take(fails_sync) {
            file.fail_sync();
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        file.sync();
        Ok(())
    }

    fn descriptor(&self) -> Option<RawFd> {
        None
    }
}
