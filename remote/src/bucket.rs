//! What tiered storage needs of an object store.

use std::ops::Range;

use bytes::Bytes;
use penstock_storage::StorageError;

pub type Result<T> = std::result::Result<T, RemoteError>;

/// An object's bytes, which are read as they are uploaded.
pub type Parts<'a> = &'a mut dyn Iterator<Item = Result<Bytes>>;

#[derive(Debug, thiserror::Error)]
pub enum RemoteError {
    /// A request has failed, and may still have taken effect.
    #[error("cannot {action} {key} in the bucket: {cause}")]
    Bucket { action: &'static str, key: String, cause: String },
    #[error("this broker lacks remote.log.storage.system.enable=true")]
    NoBucket,
    #[error(
        "{0} in the bucket has uploads that the cluster's metadata lacks. Run `penstock topic \
         restore` with another name to get them back"
    )]
    Ahead(String),
    /// An object is damaged, or in a later release's format.
    #[error("in the bucket, {0}")]
    Unreadable(StorageError),
    /// The segment to upload cannot be read.
    #[error("{0}")]
    Local(StorageError),
}

/// Keys are paths below the cluster's own prefix, with `/` between their parts.
pub trait Bucket: Send + Sync {
    /// Stores an object durably. No reader sees a part of one.
    fn put(&self, key: &str, parts: Parts) -> Result<()>;
    /// Reads an object, or a range of one.
    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes>;
    /// Reads consecutive pieces of an object with one request, each into memory of its own.
    fn get_pieces(&self, key: &str, start: u64, sizes: &[usize]) -> Result<Vec<Bytes>> {
        let mut all = self.get(key, Some(start..start + sizes.iter().sum::<usize>() as u64))?;
        Ok(sizes
            .iter()
            .map(|size| Bytes::copy_from_slice(&all.split_to(all.len().min(*size))))
            .collect())
    }
    /// The names of the objects and of the directories that lie directly in `dir`.
    fn list(&self, dir: &str) -> Result<Vec<String>>;
    /// A missing object is no error.
    fn delete(&self, keys: Vec<String>) -> Result<()>;
}
