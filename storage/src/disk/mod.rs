//! The interface for all file access, so that tests can tear or fail writes and drop unsynced data.
//!
//! Every call but [`DiskFile::read_cached`] may block, so shards leave the rest to worker threads.

mod direct;
mod memory;
mod real;
mod warm;

use std::fmt::Debug;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::RawFd;
use std::path::Path;
use std::sync::Arc;

pub use memory::MemoryDisk;
pub use real::RealDisk;
pub(crate) use real::{Syncing, is_syncing};

use crate::{AtPath, Result};

pub(crate) const SECTOR_BYTES: usize = 512;

pub type SharedDisk = Arc<dyn Disk>;

/// An open file, which stays readable after it is unlinked.
pub type File = Arc<dyn DiskFile>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Read with [`DiskFile::read_direct`] only.
    Direct,
    /// Read and write a file that exists.
    Write,
    /// Read and write, creating an empty file if there is none.
    Create,
}

/// A filesystem's size, and the free space available to this user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

impl Space {
    /// The space that producers may not use, so that checkpoints, the Raft log and restarts work.
    pub fn reserve_bytes(&self) -> u64 {
        (self.total_bytes / 10).min(128 << 20)
    }

    /// The space that producers may still fill.
    pub fn usable_bytes(&self) -> u64 {
        self.free_bytes.saturating_sub(self.reserve_bytes())
    }
}

/// The result of [`DiskFile::warm`]. None of the ranges is empty.
#[derive(Debug, Default)]
pub struct Warmed {
    /// The range whose residency was checked: the requested range and some bytes past it.
    pub checked: Range<u64>,
    /// The parts of `checked` that are not in the page cache yet.
    pub missing: Vec<Range<u64>>,
    /// The parts that the call read from the device, or that the kernel is reading ahead.
    pub loaded_ranges: Vec<Range<u64>>,
}

pub trait Disk: Debug + Send + Sync {
    fn open(&self, path: &Path, access: Access) -> Result<File>;
    /// The names in a directory, sorted.
    fn list(&self, dir: &Path) -> Result<Vec<String>>;
    /// Creates a directory and any missing parents.
    fn create_dir(&self, dir: &Path) -> Result<()>;
    /// Leaves a directory to its owner and its group, on a disk that has permissions.
    fn make_private(&self, _dir: &Path) -> Result<()> {
        Ok(())
    }
    /// Removes a file, or a directory with its contents. A missing path is not an error.
    fn remove(&self, path: &Path) -> Result<()>;
    /// Renames within one directory, replacing a file of that name.
    fn rename(&self, from: &Path, to: &Path) -> Result<()>;
    /// Makes the directory's entries durable.
    fn sync_dir(&self, dir: &Path) -> Result<()>;
    /// Makes everything durable on the filesystem that holds `dir`.
    fn sync_filesystem(&self, dir: &Path) -> Result<()>;

    /// Measures the filesystem that holds `dir`.
    fn space(&self, dir: &Path) -> Result<Space>;

    /// Reads a whole file, or returns `None` if the file does not exist.
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        let file = match self.open(path, Access::Read) {
            Err(error) if error.is_not_found() => return Ok(None),
            other => other?,
        };
        let mut contents = vec![0; file.size().at("read", path)? as usize];
        file.read_at(&mut contents, 0).at("read", path)?;
        Ok(Some(contents))
    }

    /// Sets a file's contents without making them durable.
    fn write(&self, path: &Path, contents: &[u8]) -> Result<File> {
        let file = self.open(path, Access::Create)?;
        file.write_at(contents, 0).at("write", path)?;
        if file.size().at("write", path)? > contents.len() as u64 {
            file.set_size(contents.len() as u64).at("write", path)?;
        }
        Ok(file)
    }

    /// Creates and removes an empty file, and reads `meta.properties` past the page cache. This
    /// returns only if the filesystem still takes changes and the device still answers.
    fn probe(&self, dir: &Path) -> Result<()> {
        let path = dir.join("penstock.probe");
        drop(self.open(&path, Access::Create)?);
        self.remove(&path)?;
        let path = dir.join("meta.properties");
        self.open(&path, Access::Direct)?.read_direct(&mut [0], 0).at("read", &path)
    }

    /// Sets a file's contents durably. A crash leaves the old contents or the new.
    fn replace(&self, path: &Path, contents: &[u8]) -> Result<()> {
        let temporary = path.with_added_extension("tmp");
        self.write(&temporary, contents)?.sync().synced(&temporary)?;
        self.rename(&temporary, path)?;
        self.sync_dir(parent(path))
    }
}

pub trait DiskFile: Debug + Send + Sync {
    fn size(&self) -> io::Result<u64>;
    /// Fills `buffer`, or fails with `UnexpectedEof`.
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()>;
    /// Reads like [`read_at`](Self::read_at), but fails with `WouldBlock` instead of waiting for
    /// the device. The kernel still starts to read a missing page, and returns it if the device
    /// answers before the thread runs again. Only [`Self::device_reads`] reveals that case.
    fn read_cached(&self, buffer: &mut [u8], position: u64) -> io::Result<()>;
    /// A counter that rises whenever the calling thread starts a read from a device.
    fn device_reads(&self) -> u64;
    /// Reads like [`read_at`](Self::read_at), but from the device, bypassing the page cache.
    fn read_direct(&self, buffer: &mut [u8], position: u64) -> io::Result<()>;
    /// Returns once the range is in the page cache.
    fn warm(&self, position: u64, size: usize) -> io::Result<Warmed>;

    /// Drops a range's clean pages from the cache.
    fn evict(&self, _: Range<u64>) {}

    /// Disables kernel read-ahead for every call but [`warm`](Self::warm). Never blocks.
    fn stop_read_ahead(&self) {}
    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()>;
    /// Writes all of `parts`, one after the other.
    fn write_vectored_at(&self, parts: &mut [IoSlice], position: u64) -> io::Result<()> {
        self.write_at(&parts.iter().map(|part| &**part).collect::<Vec<_>>().concat(), position)
    }
    fn set_size(&self, size: u64) -> io::Result<()>;
    /// Makes the contents durable, but not the file's name.
    fn sync(&self) -> io::Result<()>;
    /// Starts writing a range to the device. Any error is left for the next sync to report.
    fn start_writeback(&self, _: Range<u64>) {}
    /// Preallocates blocks past the file's end, if that makes appends cheaper and space is ample.
    fn allocate(&self, _: Range<u64>) {}
    /// The descriptor for io_uring and `sendfile`. Only files on a real disk have one.
    fn descriptor(&self) -> Option<RawFd>;
}

/// The directory that holds `path`.
pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
