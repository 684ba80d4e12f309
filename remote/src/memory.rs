//! A bucket in memory that fails on demand, for tests and the simulator.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use bytes::Bytes;

use crate::{Bucket, Parts, RemoteError, Result};

#[derive(Debug, Default)]
pub struct MemoryBucket(Mutex<Contents>);

#[derive(Debug, Default)]
pub struct Contents {
    pub objects: BTreeMap<String, Bytes>,
    /// Two bits for each of the coming requests, the lowest first: 1 fails the request, 2 fails it
    /// after it has taken effect or damages what it reads, and anything else lets it succeed.
    pub faults: u128,
    pub is_down: bool,
}

impl MemoryBucket {
    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().expect("no thread panics with the lock")
    }

    /// `act` is told whether it is to damage its result.
    fn request<T>(
        &self,
        (action, key): (&'static str, &str),
        act: impl FnOnce(&mut BTreeMap<String, Bytes>, bool) -> Option<T>,
    ) -> Result<T> {
        let contents = &mut *self.contents();
        let fault = if contents.is_down { 1 } else { contents.faults & 3 };
        contents.faults >>= 2;
        let error =
            |cause: &str| RemoteError::Bucket { action, key: key.into(), cause: cause.into() };
        match (fault != 1).then(|| act(&mut contents.objects, fault == 2)) {
            None => Err(error("it is down")),
            Some(_) if fault == 2 && action != "read" => Err(error("the response was lost")),
            Some(outcome) => outcome.ok_or_else(|| error("there is no such object")),
        }
    }
}

impl Bucket for MemoryBucket {
    fn put(&self, key: &str, parts: Parts) -> Result<()> {
        let bytes = parts.collect::<Result<Vec<_>>>()?.concat();
        self.request(("write", key), |objects, _| {
            assert!(objects.insert(key.into(), bytes.into()).is_none(), "{key} is overwritten");
            Some(())
        })
    }

    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        self.request(("read", key), |objects, damages| {
            let whole = objects.get(key)?;
            let range = range.map_or(0..whole.len(), |it| it.start as usize..it.end as usize);
            let mut bytes = whole.get(range)?.to_vec();
            // In a batch, this is the base offset, which the batch's own checksum omits.
            bytes[7] ^= u8::from(damages);
            Some(bytes.into())
        })
    }

    fn list(&self, dir: &str) -> Result<Vec<String>> {
        let prefix = if dir.is_empty() { String::new() } else { format!("{dir}/") };
        self.request(("list", dir), |objects, _| {
            let below = objects.range(prefix.clone()..).map_while(|it| it.0.strip_prefix(&prefix));
            let names = BTreeSet::from_iter(below.filter_map(|rest| rest.split('/').next()));
            Some(names.into_iter().map(Into::into).collect())
        })
    }

    fn delete(&self, keys: Vec<String>) -> Result<()> {
        let delete = |key: &String| {
            self.request(("delete", key), |objects, _| {
                objects.remove(key);
                Some(())
            })
        };
        keys.iter().try_for_each(delete)
    }
}
