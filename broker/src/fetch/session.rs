//! The partitions that a connection fetches, and which of them need reading (KIP-227).
//!
//! Between fetches each entry is due, or watched by its owner, who will say when it is.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};

use foldhash::HashMap;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::FetchPartition;
use penstock_core::{ErrorCode, LeaderEpoch, Offset, TopicId};

use crate::api::Call;
use crate::message::{Ask, Caller, Fetched, Position, Ticket};
use crate::shard::Env;
use crate::view::Route;
use penstock_protocol::TopicKey;
use penstock_protocol::bounded_name;

/// In all of a shard's kept sessions, as a multiple of what one request may list.
const ENTRIES_PER_ELEMENT: usize = 2;
/// The room that a connection keeps from one fetch without a session to the next.
const KEPT_ROOM: usize = 16;

/// What a shard's kept sessions hold.
#[derive(Default)]
pub(crate) struct SessionBudget {
    sessions: usize,
    entries: usize,
}

#[derive(Default)]
pub(super) struct Session {
    /// Zero if it ends with its fetch.
    pub id: i32,
    next_epoch: i32,
    by_id: bool,
    entries: Vec<Option<Entry>>,
    vacant: Vec<u32>,
    places: HashMap<(TopicKey, i32), u32>,
    due: VecDeque<u32>,
    /// What the budget has been charged.
    counted: usize,
}

pub(super) struct Entry {
    pub topic: TopicKey,
    pub index: i32,
    /// Known once it has been read.
    pub topic_id: Option<TopicId>,
    pub position: Position,
    pub max_bytes: usize,
    /// The number of its latest read.
    pub read: u64,
    /// Set while that read is unanswered.
    pub promised_bytes: Option<usize>,
    pub fetched: Option<Fetched>,
    /// The owner that may hold a watch for it.
    pub watched: Option<Route>,
    /// It is part of the fetch in progress.
    pub is_served: bool,
    is_due: bool,
    /// The high watermark and log start offset that the client last got.
    sent: Option<(Offset, Offset)>,
}

/// What a fetch asked for.
#[derive(Clone, Copy)]
pub(super) struct Fingerprint {
    list: u64,
    offsets: u64,
}

impl Fingerprint {
    pub fn reads_on_from(self, last: Self) -> bool {
        self.list == last.list && self.offsets != last.offsets
    }
}

impl Entry {
    pub fn unwatch(&mut self, caller: Caller, env: &mut Env) {
        if let Some(route) = self.watched.take() {
            env.out.ask(route, Ticket { caller, request: 0, part: 0 }, Ask::Unwatch);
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
        let offsets = fetched
            .state
            .error
            .is_none()
            .then_some((fetched.state.high_watermark, fetched.state.log_start));
        std::mem::replace(&mut self.sent, offsets) != offsets
            || offsets.is_none()
            || fetched.slice.records.size() > 0
            || fetched.state.diverging.is_some()
            || fetched.state.preferred_replica.is_some()
    }
}

impl Session {
    pub fn is_kept(&self) -> bool {
        self.id != 0
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// Starts or continues a session as the request says, and tells whether it is a full fetch.
    pub fn open(
        &mut self,
        request: &FetchRequest,
        is_follower: bool,
        budget: &mut SessionBudget,
        call: &mut Call,
    ) -> Result<bool, ErrorCode> {
        let (by_id, caller, env) = (call.header.version >= 13, call.ticket.caller, &mut *call.env);
        let is_full = matches!(request.session_epoch, -1 | 0);
        if is_full {
            self.close(caller, budget, env);
            (self.by_id, self.next_epoch) = (by_id, 0);
        } else if !self.is_kept() || request.session_id != self.id {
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
            topic
                .partitions
                .iter()
                .for_each(|index| self.forget((key.clone(), *index), caller, env));
        }

        let (capacity, slots) = (&env.node.capacity, env.node.config.fetch_session_slots);
        let entries = budget.entries - self.counted + self.places.len();
        let fits = entries <= capacity.request_elements * ENTRIES_PER_ELEMENT;
        let has_slot = is_follower || budget.sessions < slots.div_ceil(capacity.shards);
        if request.session_epoch == 0 && fits && has_slot && (is_follower || !self.is_empty()) {
            self.id = env.rng.i32(1..);
            budget.sessions += 1;
        }
        if self.is_kept() {
            (budget.entries, self.counted) = (entries, self.places.len());
            if !fits {
                self.close(caller, budget, env);
                return Err(ErrorCode::FetchSessionIdNotFound);
            }
        }
        Ok(is_full)
    }

    fn put(&mut self, topic: &TopicKey, partition: &FetchPartition) {
        let position = Position {
            offset: Offset(partition.fetch_offset),
            last_epoch: LeaderEpoch(partition.last_fetched_epoch),
            leader_epoch: LeaderEpoch(partition.current_leader_epoch),
            log_start: Offset(partition.log_start_offset),
        };
        let (index, max_bytes) =
            (partition.partition, partition.partition_max_bytes.max(0) as usize);
        let place = *self.places.entry((topic.clone(), index)).or_insert_with(|| {
            self.vacant.pop().unwrap_or_else(|| {
                self.entries.push(None);
                self.entries.len() as u32 - 1
            })
        });
        let entry = self.entries[place as usize].get_or_insert_with(|| Entry {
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
        self.make_due(place);
    }

    fn forget(&mut self, key: (TopicKey, i32), caller: Caller, env: &mut Env) {
        let Some(place) = self.places.remove(&key) else { return };
        self.entries[place as usize].take().expect("it has a place").unwatch(caller, env);
        self.vacant.push(place);
    }

    pub fn close(&mut self, caller: Caller, budget: &mut SessionBudget, env: &mut Env) {
        self.entries.drain(..).flatten().for_each(|mut entry| entry.unwatch(caller, env));
        budget.sessions -= usize::from(self.is_kept());
        budget.entries -= self.counted;
        if self.is_kept() || self.entries.capacity() > KEPT_ROOM {
            *self = Self::default();
        }
        self.places.clear();
        self.due.clear();
    }

    pub fn entry(&mut self, place: u32) -> Option<&mut Entry> {
        self.entries.get_mut(place as usize)?.as_mut()
    }

    /// `places` rise.
    pub fn entries_at<'a>(&'a mut self, places: &[u32]) -> impl Iterator<Item = &'a mut Entry> {
        let (mut entries, mut next) = (self.entries.iter_mut(), 0);
        places.iter().filter_map(move |&place| {
            let skipped = place - std::mem::replace(&mut next, place + 1);
            entries.nth(skipped as usize)?.as_mut()
        })
    }

    /// News of what it read before no longer counts, since it will be read anew.
    pub fn make_due(&mut self, place: u32) {
        let Some(entry) = self.entry(place).filter(|entry| !entry.is_due) else { return };
        (entry.is_due, entry.read) = (true, 0);
        self.due.push_back(place);
    }

    pub fn next_due(&mut self) -> Option<(u32, &mut Entry)> {
        // A forgotten entry leaves its place in the line behind.
        let is_due = |place: &u32| self.entries[*place as usize].as_ref().is_some_and(|e| e.is_due);
        let place = std::iter::from_fn(|| self.due.pop_front()).find(is_due)?;
        let entry = self.entries[place as usize].as_mut()?;
        entry.is_due = false;
        Some((place, entry))
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let (mut list, mut offsets) = (DefaultHasher::new(), DefaultHasher::new());
        for entry in self.entries.iter().flatten() {
            (&entry.topic, entry.index).hash(&mut list);
            entry.position.offset.hash(&mut offsets);
        }
        Fingerprint { list: list.finish(), offsets: offsets.finish() }
    }

    /// Rotates a new session's line.
    pub fn serve_from(&mut self, place: u32) {
        self.due.rotate_left((place as usize).min(self.due.len()));
    }
}
