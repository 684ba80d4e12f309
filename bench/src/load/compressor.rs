//! Compresses batches, mostly without running the codec.
//!
//! Batches with the same number of records differ only in their keys and stamps. So one batch is
//! compressed with random bytes in those places, which lz4, snappy and zstd tend to store as
//! literals. Later batches copy that template and overwrite the literals with their own keys and
//! stamps.

use std::collections::HashMap;
use std::ops::Range;

use bytes::Bytes;
use penstock_core::Codec;
use penstock_core::batch::{BatchBuilder, Record, Records, decompress};

use crate::settings::STAMP_BYTES;

/// A template costs a few compressions, so it is built only once a record count has occurred this
/// often.
const OCCURRENCES_BEFORE_TEMPLATE: u32 = 4;
/// How often to try building a template. A random byte sometimes extends a match, and must then be
/// drawn again.
const ATTEMPTS: usize = 8;
const MAX_PLAIN_BYTES: usize = 2 << 20;
/// The most memory that one thread's templates may use.
const MAX_KEPT_BYTES: usize = 64 << 20;

/// Compresses batches whose records all have the same size.
pub(super) struct Compressor {
    pub codec: Codec,
    may_repeat_payloads: bool,
    /// For each record count, how often it has occurred, and its template if it has one.
    lengths: HashMap<usize, (u32, Option<Template>)>,
    kept_bytes: usize,
    fields: Vec<u8>,
}

struct Template {
    compressed: Bytes,
    /// The position of each key and stamp in `compressed`, in order.
    slots: Vec<Range<usize>>,
}

impl Compressor {
    pub fn new(codec: Codec, may_repeat_payloads: bool) -> Self {
        let (lengths, kept_bytes, fields) = Default::default();
        Self { codec, may_repeat_payloads, lengths, kept_bytes, fields }
    }

    /// Compresses and encodes a batch. With a codec, all its records must have the same timestamp.
    pub fn compress(&mut self, batch: BatchBuilder) -> Bytes {
        let plain = batch.records();
        // Gzip's Huffman coding leaves no literal bytes to overwrite.
        let is_patchable = !matches!(self.codec, Codec::None | Codec::Gzip);
        if self.may_repeat_payloads && is_patchable && plain.len() <= MAX_PLAIN_BYTES {
            let (times, template) = self.lengths.entry(batch.record_count()).or_default();
            *times = times.saturating_add(1);
            if *times == OCCURRENCES_BEFORE_TEMPLATE && self.kept_bytes < MAX_KEPT_BYTES {
                *template = Template::build(plain, self.codec);
                self.kept_bytes += template.as_ref().map_or(0, Template::size);
            }
            if let Some(template) = template {
                self.fields.clear();
                for record in records(plain) {
                    self.fields.extend_from_slice(record.key.unwrap_or_default());
                    self.fields.extend_from_slice(&value(&record)[..STAMP_BYTES]);
                }
                let fill = |copy: &mut [u8]| template.fill(copy, &self.fields);
                return batch.encode_precompressed(self.codec, &template.compressed, fill);
            }
        }
        batch.encode(self.codec)
    }
}

impl Template {
    fn build(plain: &[u8], codec: Codec) -> Option<Self> {
        let widths = records(plain).flat_map(|it| [it.key.map(<[u8]>::len), Some(STAMP_BYTES)]);
        let widths: Vec<usize> = widths.flatten().collect();
        // The payloads were drawn from seed 0, and the marks must not repeat them.
        let mut rng = fastrand::Rng::with_seed(0x5eed_5eed_5eed_5eed);
        let mut marks = vec![0; widths.iter().sum()];
        rng.fill(&mut marks);
        for _ in 0..ATTEMPTS {
            let compressed = with_fields(plain, &marks).build(codec).records;
            let (mut slots, mut rest, mut missing) = (Vec::<Range<_>>::new(), &mut marks[..], 0);
            for &width in &widths {
                let mark = rest.split_off_mut(..width).expect("the widths add up");
                let from = slots.last().map_or(0, |slot| slot.end);
                let is_mark = |it: &[u8]| it[0] == mark[0] && it == mark;
                if let Some(at) = compressed[from..].windows(width).position(is_mark) {
                    slots.push(from + at..from + at + width);
                    continue;
                }
                rng.fill(mark);
                missing += 1;
                if missing > 8 + slots.len() / 8 {
                    return None;
                }
            }
            if missing == 0 {
                let template = Self { compressed, slots };
                if template.is_valid(plain, &marks, codec) {
                    return Some(template);
                }
                rng.fill(&mut marks);
            }
        }
        None
    }

    /// Whether the template still decompresses correctly with every byte of every slot changed. It
    /// does not if a match copies from a slot.
    fn is_valid(&self, plain: &[u8], marks: &[u8], codec: Codec) -> bool {
        let others: Vec<u8> = marks.iter().map(|byte| !byte).collect();
        let mut filled = self.compressed.to_vec();
        self.fill(&mut filled, &others);
        let expected = with_fields(plain, &others).build(Codec::None).records;
        decompress(codec, &filled, expected.len(), &mut Vec::new()).is_ok_and(|it| it == expected)
    }

    fn fill(&self, copy: &mut [u8], mut fields: &[u8]) {
        for slot in &self.slots {
            let field = fields.split_off(..slot.len()).expect("there is a field for each slot");
            copy[slot.clone()].copy_from_slice(field);
        }
    }

    fn size(&self) -> usize {
        self.compressed.len() + size_of_val(&self.slots[..])
    }
}

fn records(plain: &[u8]) -> impl Iterator<Item = Record<'_>> {
    Records::new(plain).map(|record| record.expect("we wrote it"))
}

fn value<'a>(record: &Record<'a>) -> &'a [u8] {
    record.value.expect("we wrote it")
}

/// Rebuilds the records of `plain` with the keys and stamps in `fields`.
fn with_fields(plain: &[u8], mut fields: &[u8]) -> BatchBuilder {
    let mut take = |width| fields.split_off(..width).expect("there is a field for each slot");
    records(plain).fold(BatchBuilder::default(), |builder, record| {
        let key = record.key.map(|key| take(key.len()));
        let value = [take(STAMP_BYTES), &value(&record)[STAMP_BYTES..]].concat();
        builder.record(0, key, Some(&value))
    })
}

#[cfg(test)]
mod tests {
    use penstock_core::batch::HEADER_BYTES;

    use super::*;

    /// Records whose payloads are half random, and the same in every `round`.
    fn batch(round: u64, count: u64, size: usize, has_keys: bool) -> BatchBuilder {
        let mut rng = fastrand::Rng::with_seed(0);
        (round * count..(round + 1) * count).fold(BatchBuilder::default(), |builder, number| {
            let mut value = vec![0; size];
            value[..8].copy_from_slice(&number.to_be_bytes());
            rng.fill(&mut value[STAMP_BYTES..size.midpoint(STAMP_BYTES)]);
            builder.record(0, has_keys.then_some(&(number % 7).to_be_bytes()), Some(&value))
        })
    }

    /// Checks what each batch decompresses to. Returns the last batch's size, if a template was
    /// used.
    fn compress(
        mut compressor: Compressor,
        count: u64,
        size: usize,
        has_keys: bool,
    ) -> Option<usize> {
        let (mut bytes, mut scratch) = (Bytes::new(), Vec::new());
        for round in 0..u64::from(OCCURRENCES_BEFORE_TEMPLATE) + 2 {
            let plain = batch(round, count, size, has_keys).build(Codec::None);
            bytes = compressor.compress(batch(round, count, size, has_keys));
            let found = decompress(compressor.codec, &bytes[HEADER_BYTES..], 1 << 30, &mut scratch);
            assert!(found.unwrap() == plain.records, "{:?}, {count} of {size}", compressor.codec);
        }
        (compressor.kept_bytes > 0).then_some(bytes.len())
    }

    #[test]
    fn a_template_gives_each_record_its_own_key_and_stamp_at_nearly_the_codecs_size() {
        for codec in [Codec::Snappy, Codec::Lz4, Codec::Zstd] {
            for has_keys in [false, true] {
                let size = compress(Compressor::new(codec, true), 120, 1024, has_keys);
                let usual = batch(0, 120, 1024, has_keys).build(codec).size();
                // Each record has an uncompressed key and stamp, and a little framing.
                let is_near = |size| (usual..usual + 120 * 32).contains(&size);
                assert!(size.is_some_and(is_near), "{codec:?}: {size:?} beside {usual}");
            }
        }
    }

    #[test]
    fn batches_of_any_shape_come_out_whole_with_a_template_or_without() {
        for codec in [Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd] {
            for (count, size) in [(1, 16), (500, 16), (3, 17), (400, 100), (2, 70_000)] {
                compress(Compressor::new(codec, true), count, size, count % 2 == 1);
            }
        }
        assert_eq!(compress(Compressor::new(Codec::Lz4, false), 120, 1024, false), None);
    }

    #[test]
    fn a_slot_that_a_match_copies_from_is_invalid() {
        let marks: Vec<u8> = (1..=STAMP_BYTES as u8).collect();
        for (payload, is_valid) in [(vec![0; 64], true), (marks.repeat(4), false)] {
            let value = [&marks[..], &payload].concat();
            let builder = BatchBuilder::default().record(0, None, Some(&value));
            let compressed = builder.clone().build(Codec::Lz4).records;
            let at = compressed.windows(STAMP_BYTES).position(|it| it == marks).unwrap();
            let slots = std::iter::once(at..at + STAMP_BYTES).collect();
            let plain = builder.build(Codec::None).records;
            let template = Template { compressed, slots };
            assert_eq!(template.is_valid(&plain, &marks, Codec::Lz4), is_valid);
        }
    }
}
