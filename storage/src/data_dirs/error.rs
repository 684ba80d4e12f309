//! Why a node cannot use its directories: each message gives the cause and the fix.

use std::io::{self, ErrorKind};
use std::path::PathBuf;

use penstock_core::NodeId;

use crate::StorageError;

#[derive(Debug, thiserror::Error)]
pub enum DataDirError {
    #[error(
        "{path} is not formatted. Run `penstock storage format --config FILE {arguments}`, or \
         start with CLUSTER_ID set. All nodes of a cluster share one id; \
         `penstock storage random-uuid` makes one for a new cluster"
    )]
    Unformatted { path: PathBuf, arguments: String },
    #[error("{path} is already formatted. Add --ignore-formatted to format only the empty ones")]
    AlreadyFormatted { path: PathBuf },
    #[error(
        "{path} is locked by another process. Stop the node that uses it, or give this one \
         directories of its own with log.dirs"
    )]
    Locked { path: PathBuf },
    #[error(
        "{path} belongs to cluster {found}, not {expected}. Use that id, or point log.dirs at \
         this cluster's directories"
    )]
    OtherCluster { path: PathBuf, found: String, expected: String },
    #[error(
        "{path} belongs to node {found}, but node.id is {expected}. Correct node.id, or point \
         log.dirs at this node's directories"
    )]
    OtherNode { path: PathBuf, found: NodeId, expected: NodeId },
    #[error("{path} and {other} are one directory, or copies of one. Remove one from log.dirs")]
    Duplicate { path: PathBuf, other: PathBuf },
    #[error(
        "{path} was written by Apache Kafka, whose metadata Penstock cannot take over, so it is \
         left untouched. Point log.dirs at an empty directory, and copy topics over with a client"
    )]
    WrittenByKafka { path: PathBuf },
    #[error(
        "{path} is not formatted but holds files, such as {example}, so it is left untouched. \
         Point log.dirs at an empty directory, or restore this one's meta.properties"
    )]
    NotEmpty { path: PathBuf, example: String },
    #[error(
        "cannot {action} {path}: {cause}. Give this user a directory that it can write to: \
         change the owner or the mount, or set log.dirs"
    )]
    NoAccess { action: &'static str, path: PathBuf, cause: io::Error },
    #[error(
        "{path} has format version {version}, which this release cannot read. Run the newer \
         release that wrote it"
    )]
    FromTheFuture { path: PathBuf, version: u32 },
    #[error(
        "{0:?} cannot be a cluster id: it must be 1 to 255 letters, digits or punctuation marks. \
         `penstock storage random-uuid` makes one"
    )]
    BadClusterId(String),
    #[error("{0}")]
    BadQuorum(String),
    #[error(transparent)]
    Storage(StorageError),
}

impl From<StorageError> for DataDirError {
    fn from(error: StorageError) -> Self {
        use ErrorKind::{NotADirectory, PermissionDenied, ReadOnlyFilesystem};
        let denials = [PermissionDenied, ReadOnlyFilesystem, NotADirectory];
        match error {
            StorageError::Io { action, path, cause } if denials.contains(&cause.kind()) => {
                Self::NoAccess { action, path, cause }
            }
            other => Self::Storage(other),
        }
    }
}
