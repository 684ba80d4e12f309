//! The transaction coordinator for one partition of `__transaction_state`. State changes at once,
//! but no reply or marker is sent before the records ahead of it have committed. A prepared
//! transaction is therefore completed by whichever coordinator loads it.

mod entry;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use penstock_config::TransactionConfig;
use penstock_core::batch::Marker;
use penstock_core::metadata::Image;
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{ApiError, ErrorCode, LeaderEpoch, Millis, Now};

use crate::memory::Account;
pub use crate::request::transactions::*;
use crate::work::{self, PIECE};
use crate::{Effects, Memory, Page, Partitions, Record, Reply, Token, Unreadable, record};
pub use entry::STATES;
use entry::{BumpedBy, State, TxnMetadata};

/// How long a request waits for the previous transaction's markers. Kafka rejects such a request at
/// once, which costs a busy producer a retry backoff in every transaction.
const MARKER_WAIT_MS: Millis = 1000;

type Entry<'a> = (&'a Arc<str>, &'a TxnMetadata);

pub struct Coordinator {
    config: TransactionConfig,
    epoch: LeaderEpoch,
    entries: BTreeMap<Arc<str>, TxnMetadata>,
    /// When each open transaction times out.
    timeouts: BTreeSet<(Millis, Arc<str>)>,
    due: BTreeMap<Arc<str>, Millis>,
    /// The requests that wait for markers, by transactional id and in order, with their deadlines.
    waiting: BTreeMap<(Arc<str>, Token), (Millis, Request)>,
    next_expiry_ms: Millis,
    /// The transactional id that the next piece of the expiry check starts at.
    expiry_from: Arc<str>,
    memory: Account,
    effects: Effects,
}

impl Coordinator {
    /// Creates a coordinator for a partition whose leader epoch is `epoch`.
    pub fn new(config: TransactionConfig, memory: &Memory, epoch: LeaderEpoch) -> Self {
        let (entries, timeouts, due, waiting, next_expiry_ms, expiry_from, effects) =
            Default::default();
        let memory =
            Account::new(&memory.transactions, "transaction.memory.max.bytes", config.memory_bytes);
        Self {
            config,
            epoch,
            entries,
            timeouts,
            due,
            waiting,
            next_expiry_ms,
            expiry_from,
            memory,
            effects,
        }
    }

    /// Applies a record of the log. Every record must be replayed before [`start`](Self::start).
    pub fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Unreadable> {
        match record::decode_transaction(key, value)? {
            (id, Some(entry)) => self.entries.insert(id, entry),
            (id, None) => self.entries.remove(&id),
        };
        Ok(())
    }

    /// Resumes the transactions that are under way. Like a replay, this takes time in proportion to
    /// the state, and so belongs on a worker thread.
    pub fn start(&mut self, now: Now) {
        self.memory.resize(0, self.entries.iter().map(|(id, entry)| entry.bytes(id)).sum());
        self.memory.is_loading = false;
        self.next_expiry_ms = now.steady_ms + self.config.expiry_check_interval_ms;
        let busy = self.entries.iter().filter(|(_, entry)| !entry.is_idle());
        for id in busy.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.enter_state(&id, now);
        }
    }

    /// Handles a request. Its one reply comes from [`Self::take_effects`], now or later.
    pub fn handle(&mut self, token: Token, id: &str, request: Request, now: Now, image: &Image) {
        self.try_request(token, id, (now.steady_ms + MARKER_WAIT_MS, request), now, image);
    }

    fn try_request(
        &mut self,
        token: Token,
        id: &str,
        (until_ms, request): (Millis, Request),
        now: Now,
        image: &Image,
    ) {
        let mut reply = self.decide(id, &request, now, image);
        let is_busy = |reply: &Reply| {
            request.is_change()
                && matches!(reply, Err(it) if it.code == ErrorCode::ConcurrentTransactions)
        };
        // The request ended a transaction without partitions, which completes at once.
        if is_busy(&reply) && self.entries[id].is_idle() {
            reply = self.decide(id, &request, now, image);
        }
        if is_busy(&reply) {
            self.waiting.insert((id.into(), token), (until_ms, request));
        } else {
            if let (Some(id_and_epoch), Err(error)) = (request.id_and_epoch(), &reply)
                && error.code != ErrorCode::ConcurrentTransactions
            {
                self.confirm_leadership(id, id_and_epoch);
            }
            self.effects.replies.push((token, reply));
        }
    }

    /// Writes a record ahead of an error that is fatal to the producer. A deposed coordinator
    /// cannot commit the record, so it cannot reject a producer that has moved on to the new one.
    /// No record is needed if the producer's epoch is superseded, since that holds everywhere.
    fn confirm_leadership(&mut self, id: &str, by: ProducerIdAndEpoch) {
        let entry = self.entries.get(id);
        let is_over = |it: &TxnMetadata| {
            it.id_and_epoch.producer == by.producer && it.id_and_epoch.epoch > by.epoch
        };
        if !id.is_empty() && !entry.is_some_and(is_over) {
            self.effects.records.push(Record::transaction(id, entry));
        }
    }

    fn decide(&mut self, id: &str, request: &Request, now: Now, image: &Image) -> Reply {
        let done = |()| crate::Response::Done;
        let response = match (request, self.entries.get(id)) {
            (Request::List { filter, from }, _) => Response::Listed(self.list(filter, from, now)),
            _ if id.is_empty() => {
                return Err(ErrorCode::InvalidRequest.because("the transactional id is empty"));
            }
            (&Request::Init { timeout_ms, .. }, _)
                if !(1..=self.config.max_timeout_ms).contains(&timeout_ms) =>
            {
                let most = self.config.max_timeout_ms;
                let cause = format!(
                    "the timeout is {timeout_ms} ms, and transaction.max.timeout.ms is {most}"
                );
                return Err(ErrorCode::InvalidTransactionTimeout.because(cause));
            }
            (&Request::Init { timeout_ms, fresh, .. }, None) => {
                let entry = TxnMetadata::new(fresh, timeout_ms);
                let id_and_epoch = entry.id_and_epoch;
                self.admit(id, entry.bytes(id), None)?;
                self.store(id, entry, now);
                Response::Initialized(id_and_epoch)
            }
            (&Request::Init { timeout_ms, id_and_epoch, fresh }, _) => Response::Initialized(
                self.change(id, now, |entry| entry.init(timeout_ms, id_and_epoch, fresh))?,
            ),
            (Request::Describe, None) => {
                let cause = "there is no such transactional id";
                return Err(ErrorCode::TransactionalIdNotFound.because(cause));
            }
            (_, None) => {
                return Err(entry::unknown(request.id_and_epoch().expect("it names a producer")));
            }
            (Request::Add(id_and_epoch, partitions), _) => {
                return self.add(id, *id_and_epoch, partitions, image.index, now).map(done);
            }
            (&Request::AddImplicitly { id_and_epoch, partition, metadata_index }, _) => {
                let added = (!is_removed(Rule::ImplicitAdd)).then_some(partition);
                self.add(id, id_and_epoch, &added.into_iter().collect(), metadata_index, now)?;
                Response::Verified(self.entries[id].serial)
            }
            (&Request::EndAndBump { id_and_epoch, commits, fresh }, _) => Response::Initialized(
                self.change(id, now, |entry| entry.end_and_bump(id_and_epoch, commits, fresh))?,
            ),
            (&Request::End(id_and_epoch, commits), _) => {
                return self.change(id, now, |entry| entry.end(id_and_epoch, commits)).map(done);
            }
            (&Request::Verify(id_and_epoch, partition), Some(entry)) => {
                Response::Verified(entry.verify(id_and_epoch, partition)?)
            }
            (Request::Describe, Some(entry)) => {
                self.effects.work += work::for_scan(entry.partitions.len());
                Response::Described(entry.describe())
            }
        };
        Ok(crate::Response::Transaction(response))
    }

    /// Adds partitions that exist at `metadata_index` to the transaction of a known id.
    fn add(
        &mut self,
        id: &str,
        by: ProducerIdAndEpoch,
        partitions: &Partitions,
        metadata_index: u64,
        now: Now,
    ) -> Result<(), ApiError> {
        let entry = &self.entries[id];
        self.admit(id, entry.growth(id, partitions), Some(entry.bytes(id)))?;
        self.change(id, now, |entry| entry.add(by, partitions, now, metadata_index))
    }

    fn admit(&mut self, id: &str, growth: usize, held: Option<usize>) -> Result<(), ApiError> {
        self.memory.admit(growth, held, ErrorCode::PolicyViolation).inspect_err(|cause| {
            let shown = id.escape_debug().take(255).collect::<String>();
            self.effects.refusal =
                Some(format!("transactional id {shown} is refused memory: {cause}"));
        })
    }

    /// Runs `act` on an entry, stores any change, and starts the work that a new state requires.
    fn change<T>(&mut self, id: &str, now: Now, act: impl FnOnce(&mut TxnMetadata) -> T) -> T {
        let before = &self.entries[id];
        let mut entry = before.clone();
        let outcome = act(&mut entry);
        if entry != *before {
            let is_new_state = entry.state != before.state;
            self.store(id, entry, now);
            if is_new_state {
                self.enter_state(id, now);
            }
        }
        outcome
    }

    fn store(&mut self, id: &str, mut entry: TxnMetadata, now: Now) {
        entry.updated_ms = now.wall_ms;
        self.effects.records.push(Record::transaction(id, Some(&entry)));
        let bytes = entry.bytes(id);
        let before = self.entries.insert(id.into(), entry).map_or(0, |old| old.bytes(id));
        self.memory.resize(before, bytes);
    }

    fn enter_state(&mut self, id: &str, now: Now) {
        let (id, entry) = self.entries.get_key_value(id).expect("it has been stored");
        if let Some(due) = self.due.remove(id) {
            self.timeouts.remove(&(due, id.clone()));
        }
        match entry.state {
            State::Ongoing => {
                // The previous coordinator's clock may have been ahead.
                let age = now.wall_ms.saturating_sub(entry.started_ms.unwrap_or(0)).max(0);
                let due = now.steady_ms + (i64::from(entry.timeout_ms) - age).max(0) as u64;
                self.due.insert(id.clone(), due);
                self.timeouts.insert((due, id.clone()));
            }
            State::Prepare(commits) if entry.partitions.is_empty() => {
                self.change(&id.clone(), now, |entry| entry.state = State::Complete(commits));
            }
            State::Prepare(commits) => {
                let ProducerIdAndEpoch { producer, epoch } = entry.id_and_epoch;
                let (coordinator_epoch, serial) = (self.epoch.0, Some(entry.serial));
                let marker = Marker { producer, epoch, commits, coordinator_epoch, serial };
                let metadata_index = entry.metadata_index;
                let marker_for = |&partition| TxnMarker {
                    id: id.to_string(),
                    partition,
                    marker,
                    metadata_index,
                };
                self.effects.markers.extend(entry.partitions.iter().map(marker_for));
            }
            State::Empty | State::Complete(_) => {}
        }
    }

    /// Records that a marker has committed or that its partition is deleted. Call once per marker.
    pub fn marker_written(&mut self, written: &TxnMarker, now: Now, image: &Image) {
        let id = &*written.id;
        let entry =
            self.entries.get_mut(id).expect("an id stays until its transaction is complete");
        let before = entry.bytes(id);
        entry.partitions.remove(&written.partition);
        self.memory.resize(before, entry.bytes(id));
        if entry.partitions.is_empty() {
            self.enter_state(id, now);
            let tokens = (id.into(), Token::MIN)..=(id.into(), Token::MAX);
            let resumed: Vec<_> = self.waiting.extract_if(tokens, |_, _| true).collect();
            for ((_, token), request) in resumed {
                self.try_request(token, id, request, now, image);
            }
        }
    }

    /// The entries of a piece that starts at `from`, and the id that the next piece starts at.
    fn piece(&self, from: &str) -> (Vec<Entry<'_>>, Option<Arc<str>>) {
        let (mut entries, mut work) = (Vec::new(), 0);
        for (id, entry) in self.entries.range::<str, _>((Bound::Included(from), Bound::Unbounded)) {
            if work >= PIECE {
                return (entries, Some(id.clone()));
            }
            work += 1 + work::for_bytes(id.len());
            entries.push((id, entry));
        }
        (entries, None)
    }

    fn list(&mut self, filter: &Filter, from: &str, now: Now) -> Page<Listing> {
        let (entries, next) = self.piece(from);
        let work = entries.len() / 4;
        let wanted = entries.into_iter().filter(|(_, entry)| {
            let is_older = |ms| entry.started_ms.is_none_or(|started| now.wall_ms - started > ms);
            filter.states.as_ref().is_none_or(|states| states.contains(entry.state_name()))
                && (filter.producers.is_empty()
                    || filter.producers.contains(&entry.id_and_epoch.producer))
                && filter.older_than_ms.is_none_or(is_older)
        });
        let listed = wanted.map(|(id, entry)| Listing {
            id: id.clone(),
            producer: entry.id_and_epoch.producer,
            state: entry.state_name(),
        });
        let page = Page { items: listed.collect(), next: next.as_deref().map(String::from) };
        self.effects.work += work;
        page
    }

    /// Expires the idle transactional ids in the next piece of the check.
    fn expire(&mut self, now: Now) {
        let oldest_ms = now.wall_ms - self.config.id_expiration_ms;
        let (entries, next) = self.piece(&self.expiry_from);
        let work = entries.len() / 4;
        let old = entries.into_iter().filter(|(_, it)| it.is_idle() && it.updated_ms <= oldest_ms);
        for id in Vec::from_iter(old.map(|(id, _)| id.clone())) {
            self.memory.resize(self.entries.remove(&id).map_or(0, |entry| entry.bytes(&id)), 0);
            self.effects.records.push(Record::transaction::<TxnMetadata>(&id, None));
        }
        self.effects.work += work;
        if next.is_none() {
            self.next_expiry_ms = now.steady_ms + self.config.expiry_check_interval_ms;
        }
        self.expiry_from = next.unwrap_or_default();
    }

    /// When [`Self::tick`] next has work, which is at once if its last call left some.
    pub fn next_deadline(&self) -> Millis {
        let waits = self.waiting.values().map(|waiting| waiting.0);
        waits.chain(self.timeouts.first().map(|it| it.0)).fold(self.next_expiry_ms, Millis::min)
    }

    /// Does a piece of the work that is due.
    pub fn tick(&mut self, now: Now, image: &Image) {
        let cause =
            if image.serves_transactions_v2() { BumpedBy::Timeout } else { BumpedBy::Other };
        let end = self.effects.progress() + PIECE;
        while self.effects.progress() < end
            && let Some((_, id)) = self.timeouts.first().filter(|it| it.0 <= now.steady_ms).cloned()
        {
            self.effects.work += 10 + self.entries[&id].partitions.len();
            let (shown, timeout_ms) = (id.escape_debug().to_string(), self.entries[&id].timeout_ms);
            tracing::info!(
                "aborting the transaction of {shown:.255}, which exceeded its timeout of \
                 {timeout_ms} ms"
            );
            self.change(&id, now, |entry| entry.fence(cause));
        }
        let overdue = self.waiting.extract_if(.., |_, waiting| waiting.0 <= now.steady_ms);
        self.effects.replies.extend(overdue.map(|((_, token), _)| (token, Err(entry::busy()))));
        if self.next_expiry_ms <= now.steady_ms {
            self.expire(now);
        }
    }

    pub fn take_effects(&mut self) -> Effects {
        std::mem::take(&mut self.effects)
    }
}
