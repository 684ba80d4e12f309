//! Storage errors, each of which names the path involved.

use std::io;
use std::path::{Path, PathBuf};

pub type Result<T> = std::result::Result<T, StorageError>;

#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    /// An I/O operation failed, and may be retried.
    #[error("cannot {action} {path}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    /// A sync failed, and the node must stop. The kernel may have dropped the dirty pages, so a
    /// retry could report success without writing them.
    #[error("cannot sync {path} to disk: {cause}")]
    Sync { path: PathBuf, cause: io::Error },
    /// Data that was once durable is corrupt or missing.
    #[error("{path} is damaged: {what}")]
    Damaged { path: PathBuf, what: String },
    /// A newer release wrote the file, so the file is left untouched.
    #[error("{path} has format version {version}, which only a newer Penstock can read")]
    FromTheFuture { path: PathBuf, version: u32 },
}

impl StorageError {
    pub fn damaged(path: &Path, what: impl Into<String>) -> Self {
        Self::Damaged { path: path.into(), what: what.into() }
    }

    /// The file's path, if the error means that its contents are corrupt or cannot be read.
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

/// Whether an error is the file's fault. A lack of descriptors or memory is the process's.
pub(crate) fn is_unreadable(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidData, IsADirectory, NotFound, PermissionDenied, UnexpectedEof};
    matches!(error.kind(), InvalidData | UnexpectedEof | NotFound | IsADirectory | PermissionDenied)
        // Filesystems report their own corruption as `EBADMSG` or `EUCLEAN`.
        || matches!(error.raw_os_error(), Some(libc::EIO | libc::ENODATA | libc::EBADMSG | libc::EUCLEAN))
}

/// Adds the path to an I/O error.
pub trait AtPath<T> {
    /// Wraps an error whose message is "cannot `action` `path`".
    fn at(self, action: &'static str, path: &Path) -> Result<T>;
    /// Wraps the error of a sync, which is fatal.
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
