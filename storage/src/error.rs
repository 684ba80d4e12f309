//! What can go wrong on disk, always with the path it went wrong at.

use std::io;
use std::path::{Path, PathBuf};

pub type Result<T> = std::result::Result<T, StorageError>;

#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    /// The operation may be tried again.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    /// The kernel may have dropped the dirty pages, so a second try would lie. The node must stop.
    #[error("cannot sync {} to disk: {cause}", path.display())]
    Sync { path: PathBuf, cause: io::Error },
    /// Data that was once safely on disk is not what it was.
    #[error("{} is damaged: {what}", path.display())]
    Damaged { path: PathBuf, what: String },
    /// A later release wrote this file, so it is left untouched.
    #[error(
        "{} has format version {version}, which only a newer Penstock can read",
        path.display()
    )]
    FromTheFuture { path: PathBuf, version: u32 },
}

impl StorageError {
    pub fn damaged(path: &Path, what: impl Into<String>) -> Self {
        Self::Damaged { path: path.into(), what: what.into() }
    }

    /// The file, if the error says that its contents are wrong or cannot be had.
    pub fn unreadable_file(&self) -> Option<&Path> {
        match self {
            Self::Io { path, cause, .. } if is_unreadable(cause) => Some(path),
            _ => None,
        }
    }

    pub(crate) fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }
}

/// False for an error that is about the process, such as a lack of descriptors or memory.
pub(crate) fn is_unreadable(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidData, IsADirectory, NotFound, PermissionDenied, UnexpectedEof};
    matches!(error.kind(), InvalidData | UnexpectedEof | NotFound | IsADirectory | PermissionDenied)
        // The last two are how filesystems report their own checksums and structures as wrong.
        || matches!(error.raw_os_error(), Some(libc::EIO | libc::ENODATA | libc::EBADMSG | libc::EUCLEAN))
}

/// Adds the path to an I/O error.
pub trait AtPath<T> {
    /// `action` completes "cannot ... PATH".
    fn at(self, action: &'static str, path: &Path) -> Result<T>;
    /// For the result of a sync, whose failure is fatal.
    fn synced(self, path: &Path) -> Result<T>;
}

impl<T> AtPath<T> for io::Result<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| StorageError::Io { action, path: path.into(), cause })
    }

    fn synced(self, path: &Path) -> Result<T> {
        self.map_err(|cause| StorageError::Sync { path: path.into(), cause })
    }
}
