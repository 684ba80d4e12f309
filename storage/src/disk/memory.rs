//! A disk in memory for tests and the simulator. It knows what was synced, and can lose the rest.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::RawFd;
use std::path::{Component, Path};
use std::sync::{Arc, Mutex, MutexGuard};

use super::{Access, Disk, DiskFile, File, Space};
use crate::{AtPath, Result};

/// A real disk loses whole sectors. Far smaller holes tear more, but one of a few bytes could change
/// a batch's leader epoch, which no checksum covers, and leave the fields around it whole.
const MIN_HOLE_BYTES: usize = 32;

/// Clones share one disk.
#[derive(Clone, Debug)]
pub struct MemoryDisk(Arc<Mutex<State>>);

#[derive(Clone, Debug)]
struct State {
    /// Nothing is ever freed, so unlinked files stay readable.
    files: Vec<Contents>,
    /// The root comes first.
    dirs: Vec<Directory>,
    /// How many more changes succeed.
    changes_left: Option<u64>,
    cold: bool,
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
    /// The two agree on this many leading bytes.
    agreed: usize,
}

type Entries = BTreeMap<String, Inode>;

#[derive(Clone, Debug, Default)]
struct Directory {
    current: Entries,
    /// The entries before each change since the last sync. A crash may go back to any of them.
    earlier: Vec<Entries>,
}

#[derive(Debug)]
struct MemoryFile {
    disk: MemoryDisk,
    inode: usize,
}

impl Default for MemoryDisk {
    fn default() -> Self {
        let dirs = vec![Directory::default()];
        Self(Arc::new(Mutex::new(State { files: vec![], dirs, changes_left: None, cold: false })))
    }
}

impl MemoryDisk {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no holder panics")
    }

    /// An independent copy, with the same data unsynced.
    pub fn fork(&self) -> Self {
        Self(Arc::new(Mutex::new(self.state().clone())))
    }

    /// Lets `changes` more writes, syncs and directory changes succeed, and fails all later ones.
    /// A failing write leaves its first half behind. `None` mends the disk.
    pub fn fail_after(&self, changes: Option<u64>) {
        self.state().changes_left = changes;
    }

    /// While cold, nothing is in the page cache.
    pub fn set_cold(&self, cold: bool) {
        self.state().cold = cold;
    }

    /// Cuts the power. What was synced stays; of the rest, any part may be kept, lost or zeroed.
    pub fn lose_power(&self, rng: &mut fastrand::Rng) {
        let mut state = self.state();
        state.changes_left = None;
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

    fn lose_power(&mut self, rng: &mut fastrand::Rng) {
        let (from, to) = (self.agreed, self.current.len());
        if from == to && from == self.synced.len() {
            return;
        }
        let cut = rng.usize(from..=to);
        match rng.u8(..4) {
            0 => self.current.clone_from(&self.synced),
            1 => {
                self.current.truncate(cut);
                self.current.extend_from_slice(self.synced.get(cut..).unwrap_or_default());
            }
            2 => (cut..rng.usize(cut..=to).max(cut + MIN_HOLE_BYTES).min(to))
                .for_each(|at| self.current[at] = self.synced.get(at).copied().unwrap_or(0)),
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
        let state = self.disk.state();
        let range = position as usize..position as usize + buffer.len();
        let stored = state.files[self.inode].current.get(range).ok_or(ErrorKind::UnexpectedEof)?;
        buffer.copy_from_slice(stored);
        Ok(())
    }

    fn read_cached(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        if self.disk.state().cold {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.read_at(buffer, position)
    }

    fn warm(&self, position: u64, size: usize) -> io::Result<super::Warmed> {
        self.read_at(&mut [], position + size as u64)?;
        let surveyed = position..position + size as u64;
        let brought = (self.disk.state().cold && size > 0).then(|| surveyed.clone());
        Ok(super::Warmed { surveyed, missing: Vec::new(), brought: Vec::from_iter(brought) })
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        let mut state = self.disk.state();
        let outcome = state.spend_change();
        let bytes = if outcome.is_ok() { bytes } else { &bytes[..bytes.len() / 2] };
        let (file, start) = (&mut state.files[self.inode], position as usize);
        if !bytes.is_empty() {
            file.agreed = file.agreed.min(start);
            file.current.resize(file.current.len().max(start + bytes.len()), 0);
            file.current[start..start + bytes.len()].copy_from_slice(bytes);
        }
        outcome
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        let mut state = self.disk.state();
        state.spend_change()?;
        let file = &mut state.files[self.inode];
        file.current.resize(size as usize, 0);
        file.agreed = file.agreed.min(size as usize);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.disk.state();
        state.spend_change()?;
        state.files[self.inode].sync();
        Ok(())
    }

    fn descriptor(&self) -> Option<RawFd> {
        None
    }
}
