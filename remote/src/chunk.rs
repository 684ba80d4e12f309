//! Verified batches from the bucket, in memory, from which a shard serves fetches.

use std::ops::Range;

use bytes::Bytes;
use penstock_core::batch::{HEADER_BYTES, Header, Records, decompress};
use penstock_core::{Offset, ProducerId};
use penstock_storage::log::{BatchLimits, ReadRequest, Slice, TimestampAndOffset, WholeBatches};
use penstock_storage::transactions::AbortedTxn;

#[derive(Debug)]
pub struct Chunk {
    /// The offsets that the chunk stands for, with any gap before its first batch.
    pub offsets: Range<Offset>,
    /// The offsets of the runs of chunks that a reader of this one should load next.
    pub ahead: Vec<Range<Offset>>,
    bytes: Bytes,
    /// The offset after each batch, and the batch's position.
    batches: Vec<(Offset, u32)>,
    aborted: Vec<AbortedTxn>,
}

impl Chunk {
    /// Returns `None` unless the bytes are whole batches that end with `offsets`.
    pub(crate) fn new(
        offsets: Range<Offset>,
        bytes: Bytes,
        aborted: &[AbortedTxn],
    ) -> Option<Self> {
        let (mut batches, mut position) = (Vec::new(), 0);
        while position < bytes.len() {
            let header = Header::read(&bytes[position..]).ok()??;
            batches.push((header.next_offset(), position as u32));
            position += header.size();
        }
        let is_whole = position == bytes.len() && batches.last()?.0 == offsets.end;
        let overlaps = |it: &&AbortedTxn| it.first < offsets.end && it.last >= offsets.start;
        let aborted = aborted.iter().filter(overlaps).copied().collect();
        is_whole.then_some(Self { offsets, ahead: Vec::new(), bytes, batches, aborted })
    }

    /// The chunk's memory.
    pub fn size(&self) -> usize {
        size_of::<Self>()
            + self.bytes.len()
            + size_of_val(&*self.batches)
            + size_of_val(&*self.aborted)
            + size_of_val(&*self.ahead)
    }

    fn position(&self, batch: usize) -> usize {
        self.batches.get(batch).map_or(self.bytes.len(), |it| it.1 as usize)
    }

    fn header(&self, batch: usize) -> Header {
        Header::read(&self.bytes[self.position(batch)..])
            .ok()
            .flatten()
            .expect("it has been read before")
    }

    /// The index of the first batch that ends above `offset`.
    fn holding(&self, offset: Offset) -> usize {
        self.batches.partition_point(|batch| batch.0 <= offset)
    }

    /// The indexes of the batches that `request` gets. Its offset is below the chunk's end.
    fn select(&self, request: ReadRequest) -> Range<usize> {
        let first = self.holding(request.offset);
        let (below, from) = (self.holding(request.below).max(first), self.position(first));
        let fitting =
            (first..below).take_while(|at| self.position(at + 1) - from <= request.max_bytes);
        first..(first + fitting.count().max(request.at_least_one.into())).min(below)
    }

    fn slice(&self, batches: &Range<usize>) -> Slice {
        let [from, second, to] =
            [batches.start, batches.start + 1, batches.end].map(|at| self.position(at));
        Slice::in_memory(self.bytes.slice(from..to), second - from)
    }

    /// Whole batches for a fetch, and the aborted transactions that may have a record in them.
    pub fn read(&self, request: ReadRequest) -> (Slice, Vec<(ProducerId, Offset)>) {
        let batches = self.select(request);
        let end = self.batches[batches.clone()].last().map_or(Offset(0), |batch| batch.0);
        let aborted = self.aborted.iter().filter(|it| it.first < end && it.last >= request.offset);
        (self.slice(&batches), aborted.map(|it| (it.producer, it.first)).collect())
    }

    /// Reads for a share group, as `Log::keep_whole_batches` does.
    pub fn read_whole_batches(&self, offset: Offset, limits: BatchLimits) -> (Slice, WholeBatches) {
        let last = self.holding(limits.end + -1).min(self.batches.len() - 1);
        let below = self.batches[last].0;
        let batches = self.select(ReadRequest {
            offset,
            below,
            max_bytes: limits.max_bytes,
            at_least_one: true,
        });
        let was_aborted = |header: &Header| {
            let by = header.producer().filter(|_| header.is_transactional()).map(|it| it.0);
            self.aborted.iter().any(|it| {
                Some(it.producer) == by && (it.first..=it.last).contains(&header.base_offset())
            })
        };
        let headers = batches.clone().filter(|_| limits.finds_aborted).map(|at| self.header(at));
        let aborted =
            headers.filter(was_aborted).map(|it| it.base_offset()..it.next_offset()).collect();
        let offsets = self.header(batches.start).base_offset()..self.batches[batches.end - 1].0;
        (self.slice(&batches), WholeBatches { offsets, aborted })
    }

    /// The records at or after `from`, in the batches whose greatest timestamp is at least `timestamp`.
    pub(crate) fn times(
        &self,
        from: Offset,
        timestamp: i64,
    ) -> impl Iterator<Item = TimestampAndOffset> {
        let batches = (self.holding(from)..self.batches.len()).map(|at| (at, self.header(at)));
        let records =
            batches.filter(move |it| it.1.max_timestamp() >= timestamp).flat_map(|(at, header)| {
                let (stored, mut scratch) = (
                    &self.bytes[self.position(at) + HEADER_BYTES..self.position(at + 1)],
                    Vec::new(),
                );
                // The batch was validated, and its decompressed size bounded, when it was produced.
                let plain = header.codec().and_then(|codec| {
                    decompress(codec, stored, i32::MAX as usize, &mut scratch).ok()
                });
                let timed =
                    Records::new(plain.unwrap_or_default()).map_while(Result::ok).map(|record| {
                        TimestampAndOffset {
                            offset: header.base_offset() + record.offset_delta.into(),
                            timestamp: header.timestamp_at(record.timestamp_delta),
                            leader_epoch: header.leader_epoch(),
                        }
                    });
                Vec::from_iter(timed)
            });
        records.filter(move |record| record.offset >= from)
    }
}
