//! A subscription's position in one partition, and the check of every record that it reads there.
//!
//! When a group rebalances, the cursor itself goes to the partition's new owner. A repeated record
//! is therefore the broker's fault, and never that of a commit that came too late. A share group's
//! cursors have no owner, and a record counts as repeated if it comes again after it was accepted.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use anyhow::Result;
use kafka_protocol::messages::fetch_response::PartitionData;
use penstock_client::records::AbortedTransactions;
use penstock_core::batch::{HEADER_BYTES, Header, Records, decompress};
use rangemap::RangeSet;

use super::meter::add_due;
use super::record::Stamp;
use super::worker::StepContext;
use super::{MS, Nanos};
use crate::Settings;
use crate::check::Seen;

const MAX_PLAIN_BYTES: usize = 128 << 20;
/// A share group's record that has not come this long after the last is lost, since Kafka's default
/// lock has expired by then.
const REDELIVERY_WAIT: Nanos = 35_000 * MS;

pub(super) struct Cursor {
    pub partition: usize,
    pub leader: i32,
    pub offset: i64,
    /// The latest offset that the group's coordinator has acknowledged.
    pub committed: i64,
    /// For each producer, the records read so far, and whether its closing record has been read.
    pub seen: Vec<(Seen, bool)>,
    /// How many producers' closing records are still to come.
    open_streams: usize,
    pub corrupt: u64,
    /// Whether the run's count of finished cursors includes this one.
    pub is_finished: bool,
    pub deliveries: Deliveries,
}

/// The offsets that a share group's members have read and have accepted, and when they last read any.
#[derive(Default)]
pub(super) struct Deliveries {
    read: RangeSet<i64>,
    pub accepted: RangeSet<i64>,
    last_at: Nanos,
}

/// One set of consumers that share a topic's partitions.
pub(super) struct Subscription {
    pub topic: usize,
    /// The id of its consumer group, which exists only under `--group-protocol`.
    pub group: String,
    /// The cursors that no member owns, by partition.
    unowned: Mutex<BTreeMap<usize, Cursor>>,
}

/// The buffers that a consumer reuses from batch to batch.
#[derive(Default)]
pub(super) struct Scratch {
    plain: Vec<u8>,
    dues: Vec<(Nanos, u32)>,
}

impl Subscription {
    pub fn new(topic: usize, group: String, settings: &Settings) -> Self {
        let cursor = |partition| (partition, Cursor::new(partition, settings.producers.into()));
        let unowned = Mutex::new((0..settings.partitions as usize).map(cursor).collect());
        Self { topic, group, unowned }
    }

    pub fn unowned(&self) -> MutexGuard<'_, BTreeMap<usize, Cursor>> {
        self.unowned.lock().expect("no holder panics")
    }
}

impl Cursor {
    fn new(partition: usize, producers: usize) -> Self {
        Self {
            partition,
            leader: -1,
            offset: 0,
            committed: 0,
            seen: vec![Default::default(); producers],
            open_streams: producers,
            corrupt: 0,
            is_finished: false,
            deliveries: Deliveries::default(),
        }
    }

    /// Whether every producer's closing record has been read.
    pub fn is_closed(&self) -> bool {
        self.open_streams == 0
    }

    /// Reads a response's batches. The last batch may be truncated, and is then fetched again.
    pub fn read(
        &mut self,
        data: &PartitionData,
        scratch: &mut Scratch,
        context: &mut StepContext,
    ) -> Result<()> {
        let mut rest = data.records.as_deref().unwrap_or_default();
        let mut aborted = AbortedTransactions::of(data);
        while let Some(header) = Header::read(rest)?
            && let Some(batch) = rest.split_off(..header.size())
        {
            let records = &batch[HEADER_BYTES..];
            let is_hidden = aborted.includes(&header, records) || header.is_control();
            let is_new = header.next_offset().0 > self.offset;
            self.offset = self.offset.max(header.next_offset().0);
            if is_new && !is_hidden {
                let intact =
                    self.check(&header, records, |_| true, scratch, &context.shared.settings);
                self.corrupt +=
                    u64::try_from(header.record_count()).unwrap_or(0).saturating_sub(intact);
                context.meter.read(context.now, &scratch.dues);
            }
        }
        Ok(())
    }

    /// Reads the records that a share group's member has acquired in a response's batches.
    pub fn read_acquired(
        &mut self,
        mut batches: &[u8],
        acquired: &[Range<i64>],
        scratch: &mut Scratch,
        context: &mut StepContext,
    ) -> Result<()> {
        let Deliveries { read, accepted, last_at } = &mut self.deliveries;
        let mut counted = RangeSet::from_iter(acquired.iter().flat_map(|it| read.gaps(it)));
        for offsets in acquired {
            let repeated = accepted.overlapping(offsets);
            counted.extend(repeated.map(|it| it.start.max(offsets.start)..it.end.min(offsets.end)));
            read.insert(offsets.clone());
        }
        *last_at = context.now;
        let (expected, mut intact) =
            (counted.iter().map(|it| (it.end - it.start) as u64).sum::<u64>(), 0);
        while let Some(header) = Header::read(batches)?
            && let Some(batch) = batches.split_off(..header.size())
        {
            let counts = |offset| counted.contains(&offset);
            intact += self.check(
                &header,
                &batch[HEADER_BYTES..],
                counts,
                scratch,
                &context.shared.settings,
            );
            context.meter.read(context.now, &scratch.dues);
        }
        self.corrupt += expected.saturating_sub(intact);
        Ok(())
    }

    /// Whether a share group has read the closing records, and all before them that will ever come.
    pub fn has_delivered_all(&self, now: Nanos) -> bool {
        let Deliveries { read, last_at, .. } = &self.deliveries;
        let has_no_gap = read.len() == 1 && read.contains(&0);
        self.is_closed() && (has_no_gap || now > last_at + REDELIVERY_WAIT)
    }

    /// Returns how many of the records at the offsets that count are as a producer wrote them.
    fn check(
        &mut self,
        header: &Header,
        records: &[u8],
        counts: impl Fn(i64) -> bool,
        scratch: &mut Scratch,
        settings: &Settings,
    ) -> u64 {
        scratch.dues.clear();
        let codec = header.codec().filter(|_| header.verify(records).is_ok());
        let plain =
            codec.map(|codec| decompress(codec, records, MAX_PLAIN_BYTES, &mut scratch.plain));
        let Some(Ok(plain)) = plain else { return 0 };
        let mut intact = 0;
        let records = Records::new(plain).map_while(Result::ok);
        let base = header.base_offset().0;
        for value in
            records.filter(|it| counts(base + i64::from(it.offset_delta))).filter_map(|it| it.value)
        {
            let Some(stamp) = Stamp::read(value) else { continue };
            let Some((seen, is_closed)) = self.seen.get_mut(usize::from(stamp.producer)) else {
                continue;
            };
            if stamp.due == Stamp::CLOSING {
                self.open_streams -= usize::from(!std::mem::replace(is_closed, true));
            } else if value.len() == settings.record_bytes {
                seen.see(stamp.number);
                add_due(&mut scratch.dues, stamp.due);
            } else {
                continue;
            }
            intact += 1;
        }
        intact
    }
}
