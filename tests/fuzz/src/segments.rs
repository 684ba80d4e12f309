//! Fuzzes the recovery of a partition's directory after a crash. The input's pieces are the offset
//! index, the time index, and then the segment's batches. A batch's first byte says whether to
//! correct its checksum.

use std::path::Path;
use std::sync::Arc;

use penstock_config::TopicConfig;
use penstock_core::batch::Batch;
use penstock_core::{LeaderEpoch, Offset, TopicId, Uuid};
use penstock_storage::disk::{Disk, MemoryDisk};
use penstock_storage::dump::{Detail, dump};
use penstock_storage::log::{Log, ReadRequest, Scrubbed};

use crate::batches::{samples, with_valid_checksum};

const DIR: &str = "data/events-0";

pub fn seeds() -> Vec<Vec<u8>> {
    let (mut pieces, mut next, mut seeds) = (vec![vec![0; 8], vec![0; 12]], Offset(0), Vec::new());
    for (epoch, mut batch) in (0..).zip(samples()) {
        batch.header.assign(next, LeaderEpoch(epoch / 2));
        next = batch.header.next_offset();
        pieces.push([vec![1], batch.to_vec()].concat());
        seeds.push(crate::joined(&pieces));
    }
    seeds
}

pub fn run(input: &[u8]) {
    let (disk, config) = (
        MemoryDisk::default(),
        TopicConfig { index_interval_bytes: 100, ..TopicConfig::default() },
    );
    let open = || {
        Log::open(
            Arc::new(disk.clone()),
            DIR.as_ref(),
            TopicId(Uuid([7; 16])),
            &config,
            Default::default(),
        )
    };
    disk.create_dir("data".as_ref()).expect("memory takes writes");
    open().expect("a new log opens");
    let mut pieces = crate::pieces(input);
    let indexes = [pieces.next(), pieces.next()].map(|piece| piece.unwrap_or_default().to_vec());
    let batch = |(fixes_checksum, bytes): (&u8, &[u8])| {
        if fixes_checksum % 2 == 1 { with_valid_checksum(bytes) } else { bytes.into() }
    };
    let segment: Vec<u8> = pieces.filter_map(<[u8]>::split_first).flat_map(batch).collect();
    for (extension, contents) in
        [("index", &indexes[0]), ("timeindex", &indexes[1]), ("log", &segment)]
    {
        let path = Path::new(DIR).join(format!("{:020}.{extension}", 0));
        disk.write(&path, contents).expect("memory takes writes");
        // The dump may report damage, but must terminate.
        let _ = dump(&disk, &path, Detail::Records, &mut std::io::sink());
    }
    let Ok(mut log) = open() else { return };
    if !log.has_faults() {
        assert!(
            segment.starts_with(&read_all(&mut log)),
            "the log is not a start of what was there"
        );
    }
    while let Some(mut scrub) = log.scrub_suspect() {
        while let Scrubbed::Unfinished(rest) = log.scrubbed(scrub.run().expect("memory reads"), 0) {
            scrub = rest;
        }
    }
    log.checkpoint(log.end()).run().expect("memory takes writes");
    assert_eq!(open().expect("what was recovered opens again").end(), log.end());
}

fn read_all(log: &mut Log) -> Vec<u8> {
    let (mut offset, mut all) = (log.start(), Vec::new());
    while offset < log.end() {
        let request = ReadRequest { offset, below: log.end(), max_bytes: 1, at_least_one: true };
        let slice = log.read_blocking(request, 100, 0).expect("a recovered log reads");
        let slice = slice.expect("the log has no damage");
        let mut bytes = slice.records.load().expect("the range is there");
        let batch = Batch::split_from(&mut bytes).ok().flatten().expect("each batch is whole");
        assert!(batch.header.next_offset() > offset);
        offset = batch.header.next_offset();
        all.extend(batch.to_vec());
    }
    all
}
