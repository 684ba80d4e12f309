//! A subscription's position in one partition, and the check of every record that it reads there.
//!
//! When a group rebalances, the cursor itself goes to the partition's new owner. A repeated record
//! is therefore the broker's fault, and never that of a commit that came too late.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use anyhow::Result;
use kafka_protocol::messages::fetch_response::PartitionData;
use penstock_client::records::AbortedTransactions;
use penstock_core::batch::{HEADER_BYTES, Header, Records, decompress};

use super::Nanos;
use super::meter::add_due;
use super::record::Stamp;
use super::worker::StepContext;
use crate::Settings;
use crate::check::Seen;

const MAX_PLAIN_BYTES: usize = 128 << 20;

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
                let intact = self.check(&header, records, scratch, &context.shared.settings);
                self.corrupt +=
                    u64::try_from(header.record_count()).unwrap_or(0).saturating_sub(intact);
                context.meter.read(context.now, &scratch.dues);
            }
        }
        Ok(())
    }

    /// Returns how many of the batch's records are as a producer wrote them.
    fn check(
        &mut self,
        header: &Header,
        records: &[u8],
        scratch: &mut Scratch,
        settings: &Settings,
    ) -> u64 {
        scratch.dues.clear();
        let codec = header.codec().filter(|_| header.verify(records).is_ok());
        let plain =
            codec.map(|codec| decompress(codec, records, MAX_PLAIN_BYTES, &mut scratch.plain));
        let Some(Ok(plain)) = plain else { return 0 };
        let mut intact = 0;
        for value in Records::new(plain).map_while(Result::ok).filter_map(|record| record.value) {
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
