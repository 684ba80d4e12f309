//! A fetch session (KIP-227): the partitions that a connection fetches, and which of them need
//! reading.
//!
//! Between fetches, each entry is either due or watched by its partition, which says when it
//! becomes due.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};

use foldhash::HashMap;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::FetchPartition;
use penstock_core::{ErrorCode, LeaderEpoch, Offset, TopicId};
use penstock_protocol::{TopicKey, bounded_name};
use penstock_replication::FetchPosition;

use crate::api::Call;
use crate::context::Context;
use crate::message::{Address, Fetched, PartitionRequest, ReplyTo};
use crate::semaphore::Permits;
use crate::view::Route;

/// The capacity, in entries, that a connection keeps between fetches that have no session.
const KEPT_ROOM: usize = 16;

#[derive(Default)]
pub(crate) struct Session {
    /// Zero for a session that ends with its one fetch.
    pub id: i32,
    next_epoch: i32,
    by_id: bool,
    entries: Vec<Option<Entry>>,
    vacant: Vec<u32>,
    slots_by_partition: HashMap<(TopicKey, i32), u32>,
    due: VecDeque<u32>,
    /// An incremental session's part of the node's session entries.
    counted: Option<Permits>,
    /// A consumer's place among the node's sessions. A follower needs none.
    _slot: Option<Permits>,
}

pub(super) struct Entry {
    pub topic: TopicKey,
    pub index: i32,
    /// Set once the partition has been read.
    pub topic_id: Option<TopicId>,
    pub position: FetchPosition,
    pub max_bytes: usize,
    /// The number of the entry's latest read.
    pub read: u64,
    /// The most that the latest read may return. It is set only while that read is unanswered.
    pub promised_bytes: Option<usize>,
    pub fetched: Option<Fetched>,
    /// The partition that may hold a watch for this entry.
    pub watched: Option<Route>,
    /// True if the entry is part of the fetch in progress.
    pub is_served: bool,
    is_due: bool,
    /// The high watermark and log start offset that the client last got.
    sent: Option<(Offset, Offset)>,
}

/// Hashes of the partitions that a fetch listed, and of their offsets.
#[derive(Clone, Copy)]
pub(super) struct RequestHash {
    list: u64,
    offsets: u64,
}

impl RequestHash {
    pub fn reads_on_from(self, last: Self) -> bool {
        self.list == last.list && self.offsets != last.offsets
    }
}

impl Entry {
    pub fn unwatch(&mut self, address: Address, ctx: &mut Context) {
        if let Some(route) = self.watched.take() {
            let reply_to = ReplyTo { address, request: 0, part: 0 };
            ctx.out.request(ctx.view.current(route), reply_to, PartitionRequest::Unwatch);
        }
    }

    /// Whether the high watermark, and whether the log start offset, differ from those last sent.
    pub fn has_moved(&self, fetched: &Fetched) -> (bool, bool) {
        self.sent.map_or((false, false), |sent| {
            (sent.0 != fetched.state.high_watermark, sent.1 != fetched.state.log_start)
        })
    }

    /// Tells whether an incremental response must list the partition.
    pub fn note_sent(&mut self, fetched: &Fetched) -> bool {
        let state = &fetched.state;
        let offsets = state.error.is_none().then_some((state.high_watermark, state.log_start));
        std::mem::replace(&mut self.sent, offsets) != offsets
            || offsets.is_none()
            || fetched.slice.records.size() > 0
            || fetched.state.diverging.is_some()
            || fetched.state.preferred_replica.is_some()
    }
}

impl Session {
    pub(super) fn is_incremental(&self) -> bool {
        self.id != 0
    }

    pub(super) fn is_empty(&self) -> bool {
        self.slots_by_partition.is_empty()
    }

    /// Starts or continues a session as the request says, and tells whether it is a full fetch.
    pub(super) fn open(
        &mut self,
        request: &FetchRequest,
        is_follower: bool,
        call: &mut Call,
    ) -> Result<bool, ErrorCode> {
        let (by_id, address, ctx) =
            (call.header.version >= 13, call.reply_to.address, &mut *call.ctx);
        let is_full = matches!(request.session_epoch, -1 | 0);
        if is_full {
            self.close(address, ctx);
            (self.by_id, self.next_epoch) = (by_id, 0);
        } else if !self.is_incremental() || request.session_id != self.id {
            return Err(ErrorCode::FetchSessionIdNotFound);
        } else if request.session_epoch != self.next_epoch {
            return Err(ErrorCode::InvalidFetchSessionEpoch);
        } else if by_id != self.by_id {
            return Err(ErrorCode::FetchSessionTopicIdError);
        }
        self.next_epoch = self.next_epoch % i32::MAX + 1;
        for topic in &request.topics {
            let key = TopicKey::new(bounded_name(&topic.topic), topic.topic_id, by_id);
            topic.partitions.iter().for_each(|partition| self.put(&key, partition));
        }
        for topic in request.forgotten_topics_data.iter().filter(|_| !is_full) {
            let key = TopicKey::new(bounded_name(&topic.topic), topic.topic_id, by_id);
            for index in &topic.partitions {
                self.forget((key.clone(), *index), address, ctx);
            }
        }

        let entries = self.slots_by_partition.len();
        if request.session_epoch == 0 && (is_follower || entries > 0) {
            let slot = ctx.node.fetch_sessions.try_acquire((!is_follower).into());
            if let Some(permits) = slot.zip(ctx.node.session_entries.try_acquire(entries)) {
                (self._slot, self.counted) = Some(permits).unzip();
                self.id = ctx.rng.i32(1..);
            }
        } else if self.counted.as_mut().is_some_and(|counted| !counted.try_resize(entries)) {
            self.close(address, ctx);
            return Err(ErrorCode::FetchSessionIdNotFound);
        }
        Ok(is_full)
    }

    fn put(&mut self, topic: &TopicKey, partition: &FetchPartition) {
        let position = FetchPosition {
            offset: Offset(partition.fetch_offset),
            last_epoch: LeaderEpoch(partition.last_fetched_epoch),
            leader_epoch: LeaderEpoch(partition.current_leader_epoch),
            log_start: Offset(partition.log_start_offset),
        };
        let (index, max_bytes) =
            (partition.partition, partition.partition_max_bytes.max(0) as usize);
        let slot = *self.slots_by_partition.entry((topic.clone(), index)).or_insert_with(|| {
            self.vacant.pop().unwrap_or_else(|| {
                self.entries.push(None);
                self.entries.len() as u32 - 1
            })
        });
        let entry = self.entries[slot as usize].get_or_insert_with(|| Entry {
            topic: topic.clone(),
            index,
            topic_id: None,
            position,
            max_bytes,
            read: 0,
            promised_bytes: None,
            fetched: None,
            watched: None,
            is_served: false,
            is_due: false,
            sent: None,
        });
        (entry.position, entry.max_bytes) = (position, max_bytes);
        self.make_due(slot);
    }

    fn forget(&mut self, key: (TopicKey, i32), address: Address, ctx: &mut Context) {
        let Some(slot) = self.slots_by_partition.remove(&key) else { return };
        self.entries[slot as usize].take().expect("it has a slot").unwatch(address, ctx);
        self.vacant.push(slot);
    }

    pub(super) fn close(&mut self, address: Address, ctx: &mut Context) {
        self.entries.drain(..).flatten().for_each(|mut entry| entry.unwatch(address, ctx));
        if self.is_incremental() || self.entries.capacity() > KEPT_ROOM {
            *self = Self::default();
        }
        self.slots_by_partition.clear();
        self.due.clear();
    }

    /// Ends every watch, and has the next fetch read those partitions again.
    pub(super) fn unwatch_all(&mut self, address: Address, ctx: &mut Context) {
        for slot in 0..self.entries.len() as u32 {
            if let Some(entry) = self.entry(slot) {
                entry.unwatch(address, ctx);
                self.make_due(slot);
            }
        }
    }

    pub(super) fn entry(&mut self, slot: u32) -> Option<&mut Entry> {
        self.entries.get_mut(slot as usize)?.as_mut()
    }

    /// `slots` must be in rising order.
    pub(super) fn entries_at<'a>(
        &'a mut self,
        slots: &[u32],
    ) -> impl Iterator<Item = &'a mut Entry> {
        let (mut entries, mut next) = (self.entries.iter_mut(), 0);
        slots.iter().filter_map(move |&slot| {
            let skipped = slot - std::mem::replace(&mut next, slot + 1);
            entries.nth(skipped as usize)?.as_mut()
        })
    }

    /// Queues an entry to be read again. Responses to the entry's earlier reads no longer count.
    pub(super) fn make_due(&mut self, slot: u32) {
        let Some(entry) = self.entry(slot).filter(|entry| !entry.is_due) else { return };
        (entry.is_due, entry.read) = (true, 0);
        self.due.push_back(slot);
    }

    pub(super) fn next_due(&mut self) -> Option<(u32, &mut Entry)> {
        // A forgotten entry stays in the queue, and is skipped here.
        let is_due = |slot: &u32| self.entries[*slot as usize].as_ref().is_some_and(|e| e.is_due);
        let slot = std::iter::from_fn(|| self.due.pop_front()).find(is_due)?;
        let entry = self.entries[slot as usize].as_mut()?;
        entry.is_due = false;
        Some((slot, entry))
    }

    pub(super) fn request_hash(&self) -> RequestHash {
        let (mut list, mut offsets) = (DefaultHasher::new(), DefaultHasher::new());
        for entry in self.entries.iter().flatten() {
            (&entry.topic, entry.index).hash(&mut list);
            entry.position.offset.hash(&mut offsets);
        }
        RequestHash { list: list.finish(), offsets: offsets.finish() }
    }

    /// Rotates a new session's queue, so that the entry in `slot` is read first.
    pub(super) fn serve_from(&mut self, slot: u32) {
        self.due.rotate_left((slot as usize).min(self.due.len()));
    }
}
