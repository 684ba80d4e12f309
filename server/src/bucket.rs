//! The bucket of tiered storage, through `object_store`. Worker threads block on its requests, whose
//! sockets a small runtime of its own drives.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::buffered::BufWriter;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{GetOptions, ObjectStore, RetryConfig};
use penstock_remote::{Bucket, Parts, RemoteError, Result};
use tokio::io::AsyncWriteExt;
use tokio::runtime::Runtime;
use url::Url;

/// The size of an upload's parts. S3 wants at least 5 MiB, and at most 10,000 parts.
const PART_BYTES: usize = 8 << 20;
const PARTS_IN_FLIGHT: usize = 4;
/// How long one request is retried. A shard tries its work again after that.
const RETRY_TIME: Duration = Duration::from_secs(10);
const MAX_CAUSE_CHARS: usize = 1000;

struct ObjectBucket {
    store: Arc<dyn ObjectStore>,
    runtime: Runtime,
}

/// Opens `remote.log.storage.url`, or one cluster's prefix under it. No request is made yet, so a node
/// starts while its bucket is down.
pub fn open(
    url: &Url,
    cluster_id: Option<&str>,
    threads: usize,
) -> anyhow::Result<Arc<dyn Bucket>> {
    // An error means that a provider has been installed already.
    let _ = penstock_security::ring_provider().install_default();
    let retry = RetryConfig { retry_timeout: RETRY_TIME, max_retries: 5, ..RetryConfig::default() };
    let mut prefix = Path::from_url_path(url.path())?;
    let store: Arc<dyn ObjectStore> = match url.scheme() {
        "s3" => {
            Arc::new(AmazonS3Builder::from_env().with_url(url.as_str()).with_retry(retry).build()?)
        }
        "gs" => Arc::new(
            GoogleCloudStorageBuilder::from_env()
                .with_url(url.as_str())
                .with_retry(retry)
                .build()?,
        ),
        "az" => Arc::new(
            MicrosoftAzureBuilder::from_env().with_url(url.as_str()).with_retry(retry).build()?,
        ),
        _ => {
            let dir = format!("/{}", std::mem::take(&mut prefix));
            Arc::new(
                LocalFileSystem::new_with_prefix(dir)?
                    .with_fsync(true)
                    .with_automatic_cleanup(true),
            )
        }
    };
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime
        .worker_threads(threads)
        .thread_name("bucket")
        .on_thread_start(penstock_host::lower_priority_for_bulk);
    let runtime = runtime.enable_all().build();
    let store = Arc::new(PrefixStore::new(store, cluster_id.into_iter().fold(prefix, Path::join)));
    Ok(Arc::new(ObjectBucket { store, runtime: runtime.context("cannot start a thread")? }))
}

fn failed<E: Into<anyhow::Error>>(action: &'static str, key: &str) -> impl Fn(E) -> RemoteError {
    move |error| {
        // The cause may quote a response's body, and goes into one line of a log or a table.
        let cause = error
            .into()
            .to_string()
            .replace(char::is_control, " ")
            .chars()
            .take(MAX_CAUSE_CHARS)
            .collect();
        RemoteError::Bucket { action, key: key.into(), cause }
    }
}

impl Bucket for ObjectBucket {
    fn put(&self, key: &str, parts: Parts) -> Result<()> {
        let writer = BufWriter::with_capacity(self.store.clone(), key.into(), PART_BYTES);
        let mut writer = writer.with_max_concurrency(PARTS_IN_FLIGHT);
        // Each part is read outside the runtime, since the read may itself block on a bucket.
        for part in parts {
            let write =
                |bytes| self.runtime.block_on(writer.put(bytes)).map_err(failed("write", key));
            if let Err(error) = part.and_then(write) {
                // Parts that stay behind are left to the bucket's lifecycle rule.
                let _ = self.runtime.block_on(writer.abort());
                return Err(error);
            }
        }
        self.runtime.block_on(writer.shutdown()).map_err(failed("write", key))
    }

    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        let options = GetOptions { range: range.map(Into::into), ..GetOptions::default() };
        let read = async { self.store.get_opts(&key.into(), options).await?.bytes().await };
        self.runtime.block_on(read).map_err(failed("read", key))
    }

    fn get_pieces(&self, key: &str, start: u64, sizes: &[usize]) -> Result<Vec<Bytes>> {
        let range = start..start + sizes.iter().sum::<usize>() as u64;
        let options = GetOptions { range: Some(range.into()), ..GetOptions::default() };
        let (store, path, sizes) = (self.store.clone(), Path::from(key), sizes.to_vec());
        let read = async move {
            let mut body = store.get_opts(&path, options).await?.into_stream();
            let (mut pieces, mut received) = (Vec::new(), Bytes::new());
            for size in sizes {
                let mut piece = Vec::with_capacity(size);
                while piece.len() < size {
                    if received.is_empty() {
                        let Some(next) = body.next().await else { break };
                        received = next?;
                    }
                    piece.extend_from_slice(
                        &received.split_to(received.len().min(size - piece.len())),
                    );
                }
                pieces.push(piece.into());
            }
            // A connection is used again only once its response has been read to the end.
            body.next().await.transpose().map(|_| pieces)
        };
        // On the runtime's own threads, no part of the body has to wake another thread.
        let outcome = self.runtime.block_on(self.runtime.spawn(read));
        outcome.map_err(failed("read", key))?.map_err(failed("read", key))
    }

    fn list(&self, dir: &str) -> Result<Vec<String>> {
        let listed = self.runtime.block_on(self.store.list_with_delimiter(Some(&dir.into())));
        let listed =
            listed.map_err(failed("list", if dir.is_empty() { "the topics" } else { dir }))?;
        let paths =
            listed.objects.into_iter().map(|object| object.location).chain(listed.common_prefixes);
        Ok(paths.filter_map(|path| path.filename().map(Into::into)).collect())
    }

    fn delete(&self, keys: Vec<String>) -> Result<()> {
        let Some(first) = keys.first().cloned() else { return Ok(()) };
        let mut outcomes =
            self.store.delete_stream(stream::iter(keys).map(|key| Ok(key.into())).boxed());
        self.runtime.block_on(async {
            while let Some(outcome) = outcomes.next().await {
                match outcome {
                    Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                    Err(error) => return Err(failed("delete", &first)(error)),
                }
            }
            Ok(())
        })
    }
}
