use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{BatchConfig, *};
use crate::{Codec, ErrorCode, ProducerId};

const NOW: i64 = 1_700_000_000_000;
const CODECS: [Codec; 5] = [Codec::None, Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd];

type Fields = (i64, Option<Vec<u8>>, Option<Vec<u8>>);

fn validate_within(bytes: &[u8], config: &BatchConfig, work: usize) -> Result<Batch, BatchError> {
    let mut validator = LogValidator {
        wall_ms: NOW,
        allows_zstd: true,
        max_decompressed_bytes: 1 << 20,
        work_left: work,
        faults_left: 100,
        scratch: &mut Vec::new(),
    };
    validator.validate(Bytes::copy_from_slice(bytes), config)
}

fn validate(bytes: &[u8], config: &BatchConfig) -> Result<Batch, BatchError> {
    validate_within(bytes, config, usize::MAX)
}

fn code(bytes: &[u8], config: &BatchConfig) -> Option<ErrorCode> {
    match validate(bytes, config) {
        Err(BatchError::Refused { error, .. }) => Some(error.code),
        _ => None,
    }
}

fn build(records: &[Fields], codec: Codec) -> Vec<u8> {
    let add = |builder: BatchBuilder, (timestamp, key, value): &Fields| {
        builder.record(*timestamp, key.as_deref(), value.as_deref())
    };
    records.iter().fold(BatchBuilder::default(), add).build(codec).to_vec()
}

fn one(value: &[u8], codec: Codec) -> Vec<u8> {
    build(&[(NOW, None, Some(value.to_vec()))], codec)
}

fn read(batch: &Batch) -> Vec<Fields> {
    let mut scratch = Vec::new();
    let codec = batch.header.codec().unwrap();
    let plain = decompress(codec, &batch.records, 1 << 20, &mut scratch).unwrap();
    let fields = |record: Record| {
        let timestamp = batch.header.timestamp_at(record.timestamp_delta);
        (timestamp, record.key.map(Vec::from), record.value.map(Vec::from))
    };
    Records::new(plain).map(|record| fields(record.unwrap())).collect()
}

/// Edits a batch, then corrects its length, and its CRC with the reference implementation.
fn edited(mut bytes: Vec<u8>, edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    edit(&mut bytes);
    let (length, crc) = (bytes.len() as u32 - 12, crc32c::crc32c(&bytes[21..]));
    bytes[8..12].copy_from_slice(&length.to_be_bytes());
    bytes[17..21].copy_from_slice(&crc.to_be_bytes());
    bytes
}

fn any_records() -> impl Strategy<Value = Vec<Fields>> {
    let field = || prop::option::of(prop::collection::vec(any::<u8>(), 0..200));
    prop::collection::vec((0..NOW, field(), field()), 1..20)
}

fn any_codec() -> impl Strategy<Value = Codec> {
    prop::sample::select(&CODECS[..])
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_good_batch_is_stored_as_it_came(records in any_records(), codec in any_codec()) {
        let bytes = build(&records, codec);
        prop_assert_eq!(&edited(bytes.clone(), |_| ()), &bytes, "the reference checksum agrees");
        let batch = validate(&bytes, &BatchConfig::default()).unwrap();
        prop_assert_eq!(batch.to_vec(), bytes);
        prop_assert_eq!(read(&batch), records);
    }

    #[test]
    fn a_topic_with_its_own_codec_stores_the_same_records(
        records in any_records(), from in any_codec(), to in any_codec()
    ) {
        let config = BatchConfig { compression: Some(to), ..BatchConfig::default() };
        let stored = validate(&build(&records, from), &config).unwrap().to_vec();
        let batch = Batch::split_from(&mut stored.into()).unwrap().unwrap();
        prop_assert_eq!(batch.header.codec(), Some(to));
        prop_assert_eq!(read(&batch), records);
    }

    #[test]
    fn a_batch_truncated_or_flipped_anywhere_is_rejected(
        records in any_records(), codec in any_codec(), at: prop::sample::Index, bit in 0..8
    ) {
        let mut bytes = build(&records, codec);
        let at = at.index(bytes.len());
        prop_assert!(code(&bytes[..at], &BatchConfig::default()).is_some());
        bytes[at] ^= 1u8 << bit;
        let assigned_by_the_broker = at < 8 || (12..16).contains(&at);
        prop_assert_eq!(code(&bytes, &BatchConfig::default()).is_none(), assigned_by_the_broker);
    }

    #[test]
    fn whatever_passes_under_a_valid_checksum_can_be_read_back(
        records in any_records(), codec in any_codec(), edits: Vec<(prop::sample::Index, u8)>
    ) {
        let bytes = edited(build(&records, codec), |bytes| {
            for (at, byte) in edits.iter().take(2) {
                let at = 21 + at.index(bytes.len() - 21);
                bytes[at] = *byte;
            }
        });
        if let Ok(batch) = validate(&bytes, &BatchConfig::default()) {
            let records = read(&batch);
            prop_assert_eq!(records.len() as i32, batch.header.last_offset_delta() + 1);
            let newest = records.iter().map(|record| record.0).max().unwrap().max(-1);
            prop_assert_eq!(batch.header.max_timestamp(), newest);
        }
    }
}

#[test]
fn each_fault_gets_the_code_that_clients_expect() {
    use ErrorCode::*;
    let good = one(b"value", Codec::None);
    let check = |edit: fn(&mut Vec<u8>), expected| {
        assert_eq!(code(&edited(good.clone(), edit), &BatchConfig::default()), Some(expected));
    };
    check(|bytes| bytes[16] = 1, InvalidRecord);
    check(|bytes| bytes[16] = 9, CorruptMessage);
    check(|bytes| bytes[22] = 5, InvalidRecord);
    check(|bytes| bytes[22] = 0x08, InvalidTimestamp);
    check(|bytes| bytes[22] = 0x10, InvalidRecord);
    check(|bytes| bytes[22] = 0x20, InvalidRecord);
    check(|bytes| bytes[43..51].fill(0), InvalidRecord);
    check(|bytes| bytes[60] = 2, InvalidRecord);
    check(|bytes| (bytes[26], bytes[60]) = (1, 2), InvalidRecord);
    check(|bytes| bytes[64] = 2, InvalidRecord);
    check(|bytes| bytes.push(0), InvalidRecord);
    assert_eq!(code(&good.repeat(2), &BatchConfig::default()), Some(InvalidRecord));
}

#[test]
fn the_topics_settings_bound_size_keys_and_timestamps() {
    let good = one(&[7; 100], Codec::None);
    let check = |change: fn(&mut BatchConfig), bytes: &[u8], expected| {
        let mut config = BatchConfig::default();
        change(&mut config);
        assert_eq!(code(bytes, &config), expected);
    };
    check(|topic| topic.max_message_bytes = 100, &good, Some(ErrorCode::MessageTooLarge));
    check(|topic| topic.segment_bytes = 100, &good, Some(ErrorCode::RecordListTooLarge));
    check(|topic| topic.compact = true, &good, Some(ErrorCode::InvalidRecord));
    let late = build(&[(NOW + 11, None, None)], Codec::Lz4);
    check(|topic| topic.timestamp_after_max_ms = 10, &late, Some(ErrorCode::InvalidTimestamp));
    check(|topic| topic.timestamp_after_max_ms = 11, &late, None);
    // Records with a value take the fast path, and records without one do not.
    for value in [None, Some(vec![7; 10])] {
        let spread = [NOW - 11, NOW + 11, NOW].map(|timestamp| (timestamp, None, value.clone()));
        let (spread, refused) = (build(&spread, Codec::Lz4), Some(ErrorCode::InvalidTimestamp));
        check(|topic| topic.timestamp_after_max_ms = 10, &spread, refused);
        check(|topic| topic.timestamp_after_max_ms = 11, &spread, None);
        check(|topic| topic.timestamp_before_max_ms = 10, &spread, refused);
        check(|topic| topic.timestamp_before_max_ms = 11, &spread, None);
    }
}

#[test]
fn decompression_stops_at_its_bound_and_long_work_is_handed_back() {
    for codec in &CODECS[1..] {
        let config = BatchConfig::default();
        let bomb = one(&vec![0; 2 << 20], *codec);
        assert_eq!(code(&bomb, &config), Some(ErrorCode::MessageTooLarge));
        let large = one(&vec![0; 100_000], *codec);
        assert_eq!(validate_within(&large, &config, 50_000), Err(BatchError::TooMuchWork));
        assert!(validate_within(&large, &config, 200_000).is_ok());
    }
}

#[test]
fn snappy_may_come_without_javas_framing() {
    let plain = one(b"raw snappy", Codec::None);
    let raw = edited(plain.clone(), |bytes| {
        bytes[22] = Codec::Snappy as u8;
        bytes.truncate(HEADER_BYTES);
        bytes.extend(snap::raw::Encoder::new().compress_vec(&plain[HEADER_BYTES..]).unwrap());
    });
    let batch = validate(&raw, &BatchConfig::default()).unwrap();
    assert_eq!(read(&batch), [(NOW, None, Some(b"raw snappy".to_vec()))]);
}

#[test]
fn a_missing_max_timestamp_is_taken_from_the_records() {
    let good = build(&[(5, None, None), (9, None, None), (7, None, None)], Codec::Gzip);
    let lazy = edited(good.clone(), |bytes| bytes[35..43].fill(0xff));
    assert_eq!(validate(&lazy, &BatchConfig::default()).unwrap().to_vec(), good);
}

#[test]
fn sequences_wrap_to_zero() {
    let builder = BatchBuilder::idempotent(ProducerId(1), 0, i32::MAX);
    let batch = builder.record(NOW, None, None).record(NOW, None, None).build(Codec::None);
    assert_eq!(
        batch.header.sequenced().map(|batch| (batch.first, batch.last)),
        Some((i32::MAX, 0))
    );
}

#[test]
fn lz4_is_taken_only_in_a_frame_that_every_consumer_reads() {
    use std::io::Write;

    use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};
    let plain = one(&b"squeeze me ".repeat(20_000), Codec::None);
    let outcome = |frame: FrameInfo, edit: fn(&mut Vec<u8>)| {
        let mut encoder = FrameEncoder::with_frame_info(frame, plain[..HEADER_BYTES].to_vec());
        encoder.write_all(&plain[HEADER_BYTES..]).unwrap();
        let mut bytes = encoder.finish().unwrap();
        bytes[22] = Codec::Lz4 as u8;
        code(&edited(bytes, edit), &BatchConfig::default())
    };
    let (usual, refused) = (FrameInfo::new, Some(ErrorCode::InvalidRecord));
    let size = Some((plain.len() - HEADER_BYTES) as u64);
    let checked = usual().block_checksums(true).content_checksum(true).content_size(size);
    assert_eq!(outcome(checked.clone(), |_| ()), None);
    assert_eq!(outcome(usual().block_size(BlockSize::Max4MB), |_| ()), None);
    assert_eq!(outcome(checked, |bytes| *bytes.last_mut().unwrap() ^= 1), refused);
    assert_eq!(outcome(usual().block_mode(BlockMode::Linked), |_| ()), refused);
    assert_eq!(outcome(usual(), |bytes| bytes.truncate(bytes.len() - 4)), refused);
    assert_eq!(outcome(usual(), |bytes| bytes.push(0)), refused);
}

#[test]
fn even_tiny_batches_count_as_work() {
    let (tiny, config) = (one(b"x", Codec::Gzip), BatchConfig::default());
    assert_eq!(validate_within(&tiny, &config, 1000), Err(BatchError::TooMuchWork));
    let slow = BatchConfig { compression: Some(Codec::Zstd), zstd_level: 22, ..config };
    assert_eq!(
        validate_within(&one(b"x", Codec::None), &slow, 100_000),
        Err(BatchError::TooMuchWork)
    );
}
