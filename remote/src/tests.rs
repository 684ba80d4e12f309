//! Checks a partition in a faulty bucket against a plain list of its batches.

use std::sync::Arc;

use penstock_config::TopicConfig;
use penstock_core::batch::{Batch, BatchBuilder};
use penstock_core::metadata::{ManifestHead, ObjectId, Span};
use penstock_core::{Codec, LeaderEpoch, Offset, PartitionId, TopicId, Uuid};
use penstock_storage::disk::{Disk, MemoryDisk};
use penstock_storage::log::{Log, OpenContext, ReadRequest};

use crate::format::{Entry, Manifest, Page};
use crate::{Expiry, MemoryBucket, Remote, Update};

const PARTITION: PartitionId = PartitionId { topic: TopicId(Uuid([7; 16])), index: 1 };

struct Rig {
    bucket: Arc<MemoryBucket>,
    log: Log,
    config: TopicConfig,
    batches: Vec<Batch>,
    /// Each record's timestamp, by offset.
    times: Vec<i64>,
    head: ManifestHead,
    rng: fastrand::Rng,
}

impl Rig {
    fn new(seed: u64) -> Self {
        let (disk, config) =
            (MemoryDisk::default(), TopicConfig { segment_bytes: 900, ..Default::default() });
        disk.create_dir("data".as_ref()).unwrap();
        let log = Log::open(
            Arc::new(disk),
            "data/t-1".as_ref(),
            PARTITION.topic,
            &config,
            OpenContext::default(),
        );
        let (bucket, batches, times, head) = Default::default();
        Self {
            bucket,
            log: log.unwrap(),
            config,
            batches,
            times,
            head,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// A node with nothing in its cache.
    fn remote(&self) -> Remote {
        Remote { chunk_bytes: 200, page_segments: 3, ..Remote::new(self.bucket.clone()) }
    }

    fn append(&mut self) {
        let times = Vec::from_iter((0..self.rng.usize(1..4)).map(|_| self.rng.i64(0..1000)));
        let builder = times
            .iter()
            .fold(BatchBuilder::default(), |it, time| it.record(*time, None, Some(b"value")));
        let mut batch = builder.build(if self.rng.bool() { Codec::Snappy } else { Codec::None });
        batch.header.assign(self.log.end(), LeaderEpoch(self.batches.len() as i32 / 20));
        while let Some(work) = self.log.prepare(Some(&batch.header), &self.config, false, 0) {
            self.log.prepared(work.run().unwrap());
        }
        self.log.stage(batch.clone(), &self.config, 0);
        let write = self.log.begin_write(&self.config, false).unwrap();
        let outcome = write.run();
        self.log.end_write(write, outcome).unwrap();
        self.batches.push(batch);
        self.times.extend(times);
    }

    /// Uploads the next batches, and drops the segments below `below`. The commit may be refused.
    fn update(&mut self, below: Offset, commits: bool) {
        let from = self.head.all.end.max(below);
        let offsets = from..self.log.closed_end(from).unwrap_or(self.log.end());
        let export = (!offsets.is_empty()).then(|| self.log.export(offsets, 0));
        let expiry = Expiry { below, before_ms: i64::MIN, excess_bytes: 0 };
        let update = Update {
            partition: PARTITION,
            head: self.head,
            tag: self.rng.u64(..),
            topic: Some(Default::default()),
            expiry,
            export,
        };
        if let Some(updated) = self.remote().update(update).ok().filter(|_| commits) {
            self.head = updated.head;
            let _ = self.remote().delete(updated.garbage);
        }
    }

    fn check(&mut self, start: Offset) {
        let (remote, head) = (self.remote(), self.head);
        for _ in (0..5).filter(|_| start < head.all.end) {
            let offset = Offset(self.rng.i64(start.0..head.all.end.0));
            let request =
                ReadRequest { offset, below: head.all.end, max_bytes: 1, at_least_one: true };
            let batch = self.batches.iter().find(|it| it.header.next_offset() > offset).unwrap();
            let chunks = remote.chunks(PARTITION, &head, offset, self.rng.bool()).unwrap();
            assert_eq!(chunks[0].read(request).0.records.load().unwrap(), batch.to_vec());
            let ranges =
                Vec::from_iter(chunks.iter().map(|it| &it.offsets).chain(&chunks[0].ahead));
            assert!(ranges.windows(2).all(|pair| pair[0].end == pair[1].start), "{ranges:?}");
            assert_eq!(
                remote.epochs(PARTITION, &head).unwrap().at(offset),
                batch.header.leader_epoch()
            );

            let (time, later) =
                (self.rng.i64(0..1000), &self.times[offset.0 as usize..head.all.end.0 as usize]);
            let first_from =
                |time| later.iter().position(|it| *it >= time).map(|at| offset + at as i64);
            let found = remote.find_time(PARTITION, &head, time, offset).unwrap();
            assert_eq!(found.map(|it| it.offset), first_from(time));
            let found = remote.find_greatest_time(PARTITION, &head, offset).unwrap();
            assert_eq!(found.map(|it| it.offset), first_from(*later.iter().max().unwrap()));
        }
    }

    fn count(&self, extension: &str) -> usize {
        self.bucket.contents().objects.keys().filter(|key| key.ends_with(extension)).count()
    }
}

#[test]
fn a_manifest_has_what_was_committed_whatever_happens_to_other_attempts() {
    for seed in 0..20 {
        let (mut rig, mut start, mut heads) = (Rig::new(seed), Offset(0), Vec::new());
        for _ in 0..80 {
            (0..rig.rng.usize(..12)).for_each(|_| rig.append());
            if rig.rng.u8(..15) == 0 {
                start = Offset(rig.rng.i64(start.0..=rig.log.end().0));
            }
            rig.bucket.contents().faults = rig.rng.u128(..) & rig.rng.u128(..) & rig.rng.u128(..);
            let commits = rig.rng.u8(..5) > 0;
            rig.update(start, commits);
            heads.push(rig.head);
            // A deposed leader sweeps by a manifest that is out of date.
            let _ = rig.remote().sweep(PARTITION, &heads[rig.rng.usize(..heads.len())]);
            rig.bucket.contents().faults = 0;
            rig.check(start);
        }
        rig.append();
        rig.update(start, true);
        rig.remote().sweep(PARTITION, &rig.head).unwrap();
        let bytes: usize = rig
            .bucket
            .contents()
            .objects
            .iter()
            .filter(|it| it.0.ends_with(".log"))
            .map(|it| it.1.len())
            .sum();
        assert_eq!(
            (bytes as u64, rig.count(".manifest"), rig.count(".index")),
            (rig.head.all.bytes, 1, rig.count(".log"))
        );
        rig.remote().sweep_topics(|id| id != PARTITION.topic).unwrap();
        rig.check(start);
        rig.remote().sweep_topics(|id| id == PARTITION.topic).unwrap();
        assert_eq!(rig.count(""), 0);
    }
}

#[test]
fn metadata_that_has_lost_its_manifest_gets_no_new_one() {
    let mut rig = Rig::new(0);
    for _ in 0..2 {
        rig.append();
        rig.update(Offset(0), true);
    }
    let before = rig.bucket.contents().objects.clone();
    rig.head = ManifestHead::default();
    rig.update(Offset(0), true);
    assert_eq!((rig.head.id.serial, &rig.bucket.contents().objects), (0, &before));
}

#[test]
fn a_damaged_chunk_is_an_error() {
    let mut rig = Rig::new(1);
    rig.append();
    rig.update(Offset(0), true);
    let remote = rig.remote();
    assert!(remote.chunks(PARTITION, &rig.head, Offset(0), false).is_ok());
    rig.bucket.contents().faults = 2;
    let error = remote.chunks(PARTITION, &rig.head, Offset(0), false).unwrap_err().to_string();
    assert!(error.contains("wrong checksum"), "{error}");
}

/// Later releases must read these bytes, so a change here needs a new version.
#[test]
fn objects_are_stored_in_their_first_format() {
    let mut rig = Rig::new(1);
    for _ in 0..4 {
        rig.append();
        rig.update(Offset(0), true);
    }
    let line = |(key, bytes): (&String, &bytes::Bytes)| format!("{key} {bytes:02x}\n");
    let listed: String = rig
        .bucket
        .contents()
        .objects
        .iter()
        .filter(|it| !it.0.ends_with(".log"))
        .map(line)
        .collect();
    assert_eq!(listed, include_str!("objects-v1.txt"));
}

#[test]
fn a_manifest_of_100_000_segments_stays_small_and_a_read_takes_four_requests() {
    let mut rig = Rig::new(1);
    rig.append();
    rig.update(Offset(0), true);
    let (remote, last) = (Remote::new(rig.bucket.clone()), rig.head.all);
    let mut manifest = Manifest::clone(&remote.load(PARTITION, rig.head.id).unwrap());
    let (id, pages) = (ObjectId { serial: 1 << 20, tag: u64::MAX }, 100_000 / remote.page_segments);
    let span = Span {
        base: Offset(-1 << 40),
        end: Offset(-1 << 40),
        bytes: 1 << 38,
        max_timestamp: 1 << 41,
        newest_ms: 1 << 41,
    };
    remote.store(PARTITION, id, Page(std::mem::take(&mut manifest.segments))).unwrap();
    manifest.pages = [vec![Entry { id, span }; pages], vec![Entry { id, span: last }]].concat();
    remote.store(PARTITION, id, manifest).unwrap();
    assert!(rig.bucket.contents().objects.values().all(|bytes| bytes.len() < 20 << 10));
    // The fifth request would fail.
    rig.bucket.contents().faults = 1 << 8;
    assert!(
        rig.remote().chunks(PARTITION, &ManifestHead { id, ..rig.head }, Offset(0), false).is_ok()
    );
}
