//! The disk of a running node.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, IoSlice};
use std::ops::{Deref, Range};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use nix::fcntl::{FallocateFlags, PosixFadviseAdvice, fallocate, posix_fadvise};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::statfs;

use super::{Access, Disk, DiskFile, File, Space, Warmed};
use crate::{AtPath, Result};

#[derive(Debug)]
pub struct RealDisk;

static SYNCS: AtomicUsize = AtomicUsize::new(0);

/// A guard that counts as a sync in progress until it is dropped.
pub(crate) struct Syncing(());

impl Syncing {
    pub fn begin() -> Self {
        SYNCS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Syncing {
    fn drop(&mut self) {
        SYNCS.fetch_sub(1, Relaxed);
    }
}

/// Whether this process has a sync in progress, which could block a write.
pub(crate) fn is_syncing() -> bool {
    SYNCS.load(Relaxed) > 0
}

impl Disk for RealDisk {
    fn open(&self, path: &Path, access: Access) -> Result<File> {
        if access == Access::Direct {
            return Ok(Arc::new(RealFile(Some(super::direct::open(path).at("open", path)?))));
        }
        let mut options = OpenOptions::new();
        options.read(true).write(access != Access::Read).create(access == Access::Create);
        Ok(Arc::new(RealFile(Some(options.open(path).at("open", path)?))))
    }

    fn list(&self, dir: &Path) -> Result<Vec<String>> {
        let names = fs::read_dir(dir).at("list", dir)?;
        let names = names.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        let mut names = names.collect::<io::Result<Vec<_>>>().at("list", dir)?;
        names.sort_unstable();
        Ok(names)
    }

    fn create_dir(&self, dir: &Path) -> Result<()> {
        fs::create_dir_all(dir).at("create", dir)
    }

    fn make_private(&self, dir: &Path) -> Result<()> {
        let mode = fs::metadata(dir).at("read", dir)?.permissions().mode();
        match fs::set_permissions(dir, fs::Permissions::from_mode(mode & !0o007)) {
            // Another user owns the directory, as on some volumes, and has chosen its permissions.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
            other => other.at("change the permissions of", dir),
        }
    }

    fn remove(&self, path: &Path) -> Result<()> {
        match fs::remove_file(path) {
            Err(error) if error.kind() == ErrorKind::IsADirectory => fs::remove_dir_all(path),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other,
        }
        .at("remove", path)
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        fs::rename(from, to).at("rename", from)
    }

    fn sync_dir(&self, dir: &Path) -> Result<()> {
        let _syncing = Syncing::begin();
        fs::File::open(dir).at("open", dir)?.sync_all().synced(dir)
    }

    fn sync_filesystem(&self, dir: &Path) -> Result<()> {
        let _syncing = Syncing::begin();
        let handle = fs::File::open(dir).at("open", dir)?;
        nix::unistd::syncfs(&handle).map_err(io::Error::from).synced(dir)
    }

    fn space(&self, dir: &Path) -> Result<Space> {
        let stats = nix::sys::statvfs::statvfs(dir).map_err(io::Error::from).at("measure", dir)?;
        // Some filesystems report no size, and count as unlimited.
        let bytes = |blocks: u64| match stats.blocks() {
            0 => i64::MAX as u64,
            _ => blocks.saturating_mul(stats.fragment_size()),
        };
        let (total_bytes, free_bytes) = (bytes(stats.blocks()), bytes(stats.blocks_available()));
        Ok(Space { total_bytes, free_bytes })
    }
}

/// An open file, which is `None` only while it is dropped.
#[derive(Debug)]
struct RealFile(Option<fs::File>);

impl Deref for RealFile {
    type Target = fs::File;

    fn deref(&self) -> &fs::File {
        self.0.as_ref().expect("the file is open")
    }
}

/// The last close of a deleted file frees its blocks, which waits for the device. A shard may hold
/// the last reference, through a response that was slow to leave, so another thread closes the file.
impl Drop for RealFile {
    fn drop(&mut self) {
        let deleted = self.0.take().filter(|file| file.metadata().is_ok_and(|it| it.nlink() == 0));
        if let Some(file) = deleted {
            // If no thread can be started, the file is closed here.
            _ = std::thread::Builder::new().name("close".into()).spawn(move || drop(file));
        }
    }
}

impl DiskFile for RealFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.read_exact_at(buffer, position)
    }

    fn read_cached(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let target = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        // SAFETY: the descriptor is open, and `target` describes `buffer`, which outlives the call.
        let read =
            unsafe { libc::preadv2(self.as_raw_fd(), &target, 1, position as _, libc::RWF_NOWAIT) };
        match usize::try_from(read).map_err(|_| io::Error::last_os_error()) {
            Ok(read) if read == buffer.len() => Ok(()),
            // Only the first pages were cached, or the file is short. A blocking read tells which.
            Ok(_) => Err(ErrorKind::WouldBlock.into()),
            // Some filesystems, tmpfs among them, cannot say whether a read would wait.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                self.read_exact_at(buffer, position)
            }
            Err(error) => Err(error),
        }
    }

    fn device_reads(&self) -> u64 {
        getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.block_reads() as u64)
    }

    fn read_direct(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        super::direct::read(self, buffer, position)
    }

    fn warm(&self, position: u64, size: usize) -> io::Result<Warmed> {
        super::warm::warm(self, position..position + size as u64)
    }

    fn evict(&self, range: Range<u64>) {
        let (start, size) = (range.start as i64, (range.end - range.start) as i64);
        // The call is only a hint, so its failure is harmless.
        let _ = posix_fadvise(&**self, start, size, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    }

    fn stop_read_ahead(&self) {
        let _ = posix_fadvise(&**self, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM);
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.write_all_at(bytes, position)
    }

    fn write_vectored_at(&self, mut parts: &mut [IoSlice], mut position: u64) -> io::Result<()> {
        while !parts.is_empty() {
            match nix::sys::uio::pwritev(&**self, parts, position as i64) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => {
                    IoSlice::advance_slices(&mut parts, written);
                    position += written as u64;
                }
                Err(nix::errno::Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn sync(&self) -> io::Result<()> {
        let _syncing = Syncing::begin();
        self.sync_data()
    }

    fn start_writeback(&self, range: Range<u64>) {
        let (start, size) = (range.start as i64, (range.end - range.start) as i64);
        let flags = libc::SYNC_FILE_RANGE_WRITE;
        // SAFETY: the descriptor is open, and the call takes no pointer.
        unsafe { libc::sync_file_range(self.as_raw_fd(), start, size, flags) };
    }

    /// Preallocates on ext4 only. Otherwise ext4 reserves each block as it is written and places
    /// the block during writeback, under a lock that appends need.
    fn allocate(&self, range: Range<u64>) {
        const AMPLE_BYTES: u64 = 2 << 30;
        let Ok(stats) = statfs::fstatfs(&**self) else { return };
        let (free, block) = (stats.blocks_available(), stats.block_size() as u64);
        let is_ample = free > stats.blocks() / 10 && free.saturating_mul(block) > AMPLE_BYTES;
        if stats.filesystem_type() == statfs::EXT4_SUPER_MAGIC && is_ample {
            let (start, size) = (range.start as i64, (range.end - range.start) as i64);
            // If preallocation fails, appends allocate their own blocks and report a full disk.
            let _ = fallocate(&**self, FallocateFlags::FALLOC_FL_KEEP_SIZE, start, size);
        }
    }

    fn descriptor(&self) -> Option<RawFd> {
        Some(self.as_raw_fd())
    }
}
