//! Fuzzes the validation of a produced batch. The first byte picks the topic's settings. The length
//! and the checksum are corrected, since hardly any input would pass them otherwise.

use bytes::Bytes;
use penstock_config::{Layers, NodeConfig, TopicConfig};
use penstock_core::batch::{
    Batch, BatchBuilder, HEADER_BYTES, LogValidator, Marker, Records, crc32c, decompress,
};
use penstock_core::metadata::Overrides;
use penstock_core::{Codec, ProducerId};

const MAX_BYTES: usize = 1 << 20;
const CODECS: [Codec; 5] = [Codec::None, Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd];

/// Returns `bytes` with the length and checksum of one batch.
pub fn with_valid_checksum(bytes: &[u8]) -> Vec<u8> {
    let mut batch = bytes.to_vec();
    if batch.len() >= HEADER_BYTES {
        let (length, crc) = (batch.len() as u32 - 12, crc32c(&batch[21..]));
        batch[8..12].copy_from_slice(&length.to_be_bytes());
        batch[17..21].copy_from_slice(&crc.to_be_bytes());
    }
    batch
}

/// Sample batches: one in each codec, an idempotent one, a transactional one and a marker.
pub fn samples() -> Vec<Batch> {
    let fill = |builder: BatchBuilder| {
        builder.record(5, Some(b"key"), Some(&[7; 40])).record(9, Some(b""), None)
    };
    let producer = ProducerId(1);
    let marker =
        Marker { producer, epoch: 0, commits: false, coordinator_epoch: 0, serial: Some(1) };
    let sequenced = [
        BatchBuilder::idempotent(ProducerId(2), 0, 0),
        BatchBuilder::transactional(producer, 0, 0),
    ];
    let plain = CODECS.map(|codec| fill(BatchBuilder::default()).build(codec));
    plain
        .into_iter()
        .chain(sequenced.map(|it| fill(it).build(Codec::None)))
        .chain([marker.batch(9)])
        .collect()
}

pub fn seeds() -> Vec<Vec<u8>> {
    samples().iter().map(|batch| [vec![0], batch.to_vec()].concat()).collect()
}

fn configs() -> Vec<TopicConfig> {
    let (file, none) =
        (NodeConfig::from_pairs(&[]).expect("the defaults are valid"), Overrides::new());
    let codecs = ["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]
        .map(|it| ("compression.type", it));
    let others = [
        ("cleanup.policy", "compact"),
        ("message.timestamp.type", "LogAppendTime"),
        ("message.timestamp.after.max.ms", "1"),
    ];
    let config = |(key, value): (&str, &str)| {
        Layers { node: &none, cluster: &none, file: file.file() }
            .topic(&[(key.into(), value.into())].into())
    };
    codecs.into_iter().chain(others).map(config).collect()
}

pub fn run(input: &[u8]) {
    static CONFIGS: std::sync::LazyLock<Vec<TopicConfig>> = std::sync::LazyLock::new(configs);
    let Some((choice, bytes)) = input.split_first() else { return };
    let mut scratch = Vec::new();
    let mut validator = LogValidator {
        wall_ms: 8,
        allows_zstd: true,
        max_decompressed_bytes: MAX_BYTES,
        work_left: 64 * MAX_BYTES,
        faults_left: 100,
        scratch: &mut scratch,
    };
    let Ok(batch) = validator.validate(
        Bytes::from(with_valid_checksum(bytes)),
        &CONFIGS[usize::from(*choice) % CONFIGS.len()].batch,
    ) else {
        return;
    };
    // A consumer must be able to read every batch that passes validation.
    batch.header.verify(&batch.records).expect("the checksum holds");
    let codec = batch.header.codec().expect("the codec is known");
    let plain =
        decompress(codec, &batch.records, MAX_BYTES, &mut scratch).expect("the batch decompresses");
    let deltas =
        Records::new(plain).map(|record| record.expect("each record is whole").offset_delta);
    assert!(deltas.eq(0..batch.header.record_count()));
}
