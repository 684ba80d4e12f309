//! A share partition: which of a partition's records one share group has yet to finish, who holds
//! each, and how often each has been delivered. The partition's leader keeps this value.

use std::ops::Range;
use std::sync::Arc;

use penstock_config::ShareSettings;
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{ApiError, ErrorCode, LeaderEpoch, Millis, Offset};
use rangemap::RangeMap;

use crate::request::share::ShareState;

/// The most records by which the rest of a batch may exceed the limit on record locks.
const MAX_OVERSHOOT: i64 = 10_000;

/// A member of a share group, in one session.
#[derive(Debug, PartialEq, Eq)]
pub struct ShareMember {
    pub connection: u64,
    /// A random number. After a move between shards, the requests of a connection's next session may
    /// overtake the release of its last one.
    pub session: u64,
    pub id: Box<str>,
    pub group: Arc<str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AcknowledgeType {
    /// The offset has no record for the application, such as one that compaction has removed.
    Gap,
    Accept,
    Release,
    Reject,
    Renew,
}

/// Offsets in order, which do not overlap, each with what its member says of them.
pub type Acknowledgements = Vec<(Range<Offset>, AcknowledgeType)>;
/// Offsets in order, each with the delivery count.
pub type AcquiredRecords = Vec<(Range<Offset>, i16)>;

/// How many records a fetch has room for.
#[derive(Clone, Copy, Debug, Default)]
pub struct RecordLimit {
    pub max_records: i64,
    /// Unless the limit is strict, the rest of the last batch is acquired too.
    pub is_strict: bool,
}

/// Counts of records, by what has happened to them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ShareCounts {
    pub acquired: u64,
    /// By [`AcknowledgeType`].
    pub acknowledged: [u64; AcknowledgeType::ALL.len()],
    pub lock_timeouts: u64,
    /// Records that were given up at the delivery count limit.
    pub archived: u64,
}

#[derive(Debug)]
pub struct SharePartition {
    /// No record from this offset on has been delivered.
    end: Offset,
    /// The group is done with every offset below `end` that is not here.
    in_flight: RangeMap<Offset, InFlight>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct InFlight {
    deliveries: i16,
    /// Without a lock, a record is available.
    lock: Option<Lock>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Lock {
    expires_ms: Millis,
    member: Arc<ShareMember>,
}

impl AcknowledgeType {
    /// In the order of their numbers on the wire.
    pub const ALL: [Self; 5] = [Self::Gap, Self::Accept, Self::Release, Self::Reject, Self::Renew];
}

impl std::ops::AddAssign for ShareCounts {
    fn add_assign(&mut self, other: Self) {
        self.acquired += other.acquired;
        self.acknowledged.iter_mut().zip(other.acknowledged).for_each(|(sum, one)| *sum += one);
        self.lock_timeouts += other.lock_timeouts;
        self.archived += other.archived;
    }
}

fn size(offsets: &Range<Offset>) -> i64 {
    offsets.end - offsets.start
}

pub fn record_count(acquired: &AcquiredRecords) -> i64 {
    acquired.iter().map(|(offsets, _)| size(offsets)).sum()
}

impl SharePartition {
    /// Takes over from an earlier leader, leaving out the offsets from `log_end` on, which will hold
    /// other records. A delivery that the failover has cut short is never a record's last.
    pub fn new(state: ShareState, log_end: Offset, settings: &ShareSettings) -> Self {
        let end = state.end.clamp(Offset(0), log_end);
        let available = state.in_flight.into_iter().map(|(offsets, deliveries)| {
            let deliveries = deliveries.clamp(0, settings.delivery_count_limit - 1);
            (
                offsets.start.max(Offset(0))..offsets.end.min(end),
                InFlight { deliveries, lock: None },
            )
        });
        Self { end, in_flight: available.filter(|(offsets, _)| !offsets.is_empty()).collect() }
    }

    pub fn state(&self, leader_epoch: LeaderEpoch) -> ShareState {
        let in_flight = self.in_flight.iter().map(|(offsets, it)| (offsets.clone(), it.deliveries));
        let in_flight = in_flight.filter(|_| !is_removed(Rule::StoredInFlight));
        ShareState { leader_epoch, end: self.end, in_flight: in_flight.collect() }
    }

    /// The group is done with every record below this offset.
    pub fn start(&self) -> Offset {
        self.in_flight.first_range_value().map_or(self.end, |(offsets, _)| offsets.start)
    }

    /// How many more records may be in flight.
    fn room(&self, settings: &ShareSettings) -> i64 {
        let in_flight: i64 = self.in_flight.iter().map(|(offsets, _)| size(offsets)).sum();
        (settings.max_record_locks as i64 - in_flight).max(0)
    }

    /// The parts of `offsets` that are in flight.
    fn within(&self, offsets: &Range<Offset>) -> Vec<(Range<Offset>, InFlight)> {
        let overlapping = (!offsets.is_empty()).then(|| self.in_flight.overlapping(offsets));
        let part = |(run, it): (&Range<Offset>, &InFlight)| {
            (run.start.max(offsets.start)..run.end.min(offsets.end), it.clone())
        };
        overlapping.into_iter().flatten().map(part).collect()
    }

    /// The offsets to read for a fetch of `max_records`, from the first available record on. `None`
    /// if no record below `below` may be acquired.
    pub fn wanted(
        &self,
        max_records: i64,
        below: Offset,
        settings: &ShareSettings,
    ) -> Option<Range<Offset>> {
        let new = self.end..self.end + self.room(settings);
        let again = self.in_flight.iter().filter(|(_, it)| it.lock.is_none());
        let mut available =
            again.map(|(offsets, _)| offsets).chain([&new]).filter(|it| !it.is_empty());
        let first = available.next().filter(|first| first.start < below)?;
        let limit = below.min(first.start + max_records);
        let last = available.take_while(|it| it.start < limit).last().unwrap_or(first);
        Some(first.start..last.end.min(limit))
    }

    /// Forgets the records that the log no longer has.
    pub fn move_start(&mut self, log_start: Offset) {
        if self.start() < log_start {
            self.in_flight.remove(self.start()..log_start);
            self.end = self.end.max(log_start);
        }
    }

    /// Archives offsets that have no record to deliver. Any that a member holds stay its own.
    pub fn skip(&mut self, offsets: Range<Offset>) {
        for (run, _) in self.within(&offsets).into_iter().filter(|(_, it)| it.lock.is_none()) {
            self.in_flight.remove(run);
        }
        if offsets.contains(&self.end) {
            self.end = offsets.end;
        }
    }

    /// Locks the available records of the `batches` that were read for [`Self::wanted`], apart from
    /// the `aborted` ones.
    pub fn acquire(
        &mut self,
        (batches, aborted): (Range<Offset>, Vec<Range<Offset>>),
        limit: RecordLimit,
        member: &Arc<ShareMember>,
        now_ms: Millis,
        settings: &ShareSettings,
    ) -> AcquiredRecords {
        let room = self.room(settings);
        if room > 0 && batches.contains(&self.end) {
            let new = self.end..batches.end.min(self.end + (room + MAX_OVERSHOOT));
            self.end = new.end;
            self.in_flight.insert(new, InFlight { deliveries: 0, lock: None });
        }
        aborted.into_iter().for_each(|offsets| self.skip(offsets));
        let lock =
            Lock { expires_ms: now_ms + settings.record_lock_duration_ms, member: member.clone() };
        let mut left = if limit.is_strict { limit.max_records } else { i64::MAX };
        let mut acquired = AcquiredRecords::new();
        for (run, InFlight { deliveries, .. }) in
            self.within(&batches).into_iter().filter(|(_, it)| it.lock.is_none())
        {
            let suspects =
                suspects_per_fetch(deliveries, size(&run).min(limit.max_records), settings);
            if left == 0 || (suspects.is_some() && !acquired.is_empty()) {
                break;
            }
            let taken = run.start..run.start + suspects.unwrap_or(size(&run)).min(left);
            left = if suspects.is_some() { 0 } else { left - size(&taken) };
            let deliveries = deliveries + 1;
            self.in_flight.insert(taken.clone(), InFlight { deliveries, lock: Some(lock.clone()) });
            acquired.push((taken, deliveries));
        }
        acquired
    }

    /// Undoes an acquisition that its member never heard of.
    pub fn give_back(&mut self, acquired: &AcquiredRecords, member: &Arc<ShareMember>) {
        for (offsets, count) in acquired {
            for (run, InFlight { deliveries, lock }) in self.within(offsets) {
                if deliveries == *count && lock.is_some_and(|lock| lock.member == *member) {
                    self.in_flight.insert(run, InFlight { deliveries: deliveries - 1, lock: None });
                }
            }
        }
    }

    /// Applies all of a member's acknowledgements, or none. As on Kafka, those of offsets below the
    /// start succeed.
    pub fn acknowledge(
        &mut self,
        acknowledgements: &Acknowledgements,
        member: &Arc<ShareMember>,
        now_ms: Millis,
        settings: &ShareSettings,
        counts: &mut ShareCounts,
    ) -> Result<(), ApiError> {
        let (start, mut changes) = (self.start(), Vec::new());
        for (offsets, kind) in acknowledgements {
            let offsets = offsets.start.max(start)..offsets.end;
            let held = self.held_by(&offsets, &member.id)?;
            if *kind == AcknowledgeType::Renew && !settings.allows_renew {
                let cause = "the group's share.renew.acknowledge.enable is false";
                return Err(ErrorCode::InvalidRecordState.because(cause));
            }
            changes.extend(held.into_iter().map(|(run, it)| (run, it.deliveries, *kind)));
        }
        let expires_ms = now_ms + settings.record_lock_duration_ms;
        for (run, deliveries, kind) in changes {
            counts.acknowledged[kind as usize] += size(&run) as u64;
            match kind {
                AcknowledgeType::Release => self.unlock(run, deliveries, settings, counts),
                AcknowledgeType::Renew => {
                    let lock = Some(Lock { expires_ms, member: member.clone() });
                    self.in_flight.insert(run, InFlight { deliveries, lock });
                }
                _ => self.in_flight.remove(run),
            }
        }
        Ok(())
    }

    /// The parts of `offsets`, if the member with this id holds all of them.
    fn held_by(
        &self,
        offsets: &Range<Offset>,
        id: &str,
    ) -> Result<Vec<(Range<Offset>, InFlight)>, ApiError> {
        if offsets.end > self.end && !self.in_flight.is_empty() {
            let cause = format!("offset {} has never been acquired", offsets.end + -1);
            return Err(ErrorCode::InvalidRequest.because(cause));
        }
        let (parts, mut next) = (self.within(offsets), offsets.start);
        for (run, InFlight { lock, .. }) in &parts {
            if run.start == next && lock.as_ref().is_some_and(|lock| *lock.member.id == *id) {
                next = run.end;
            }
        }
        if next < offsets.end {
            let cause = format!(
                "the member does not hold offset {next}: its lock has expired, the leader has \
                 changed, or it was acknowledged before"
            );
            return Err(ErrorCode::InvalidRecordState.because(cause));
        }
        Ok(parts)
    }

    fn unlock(
        &mut self,
        offsets: Range<Offset>,
        deliveries: i16,
        settings: &ShareSettings,
        counts: &mut ShareCounts,
    ) {
        if deliveries < settings.delivery_count_limit {
            self.in_flight.insert(offsets, InFlight { deliveries, lock: None });
        } else {
            counts.archived += size(&offsets) as u64;
            self.in_flight.remove(offsets);
        }
    }

    /// Returns how many records were unlocked.
    fn unlock_where(
        &mut self,
        ends: impl Fn(&Lock) -> bool,
        settings: &ShareSettings,
        counts: &mut ShareCounts,
    ) -> u64 {
        let ended = self.in_flight.iter().filter(|(_, it)| it.lock.as_ref().is_some_and(&ends));
        let ended = Vec::from_iter(ended.map(|(offsets, it)| (offsets.clone(), it.deliveries)));
        let unlock = |(offsets, deliveries): (Range<Offset>, i16)| {
            self.unlock(offsets.clone(), deliveries, settings, counts);
            size(&offsets) as u64
        };
        ended.into_iter().map(unlock).sum()
    }

    /// Releases what a member has acquired in one session. Returns true if that was anything.
    pub fn release(
        &mut self,
        member: &ShareMember,
        settings: &ShareSettings,
        counts: &mut ShareCounts,
    ) -> bool {
        self.unlock_where(|lock| *lock.member == *member, settings, counts) > 0
    }

    /// Releases the records whose locks have expired. Returns true if there were any.
    pub fn expire(
        &mut self,
        now_ms: Millis,
        settings: &ShareSettings,
        counts: &mut ShareCounts,
    ) -> bool {
        let expired = self.unlock_where(|lock| lock.expires_ms <= now_ms, settings, counts);
        counts.lock_timeouts += expired;
        expired > 0
    }

    /// When the next lock expires, if any record is locked.
    pub fn next_expiry_ms(&self) -> Option<Millis> {
        self.in_flight.iter().filter_map(|(_, it)| Some(it.lock.as_ref()?.expires_ms)).min()
    }
}

/// How many of `records` one fetch gets, if they have failed so often that one may be crashing its
/// consumers. As on Kafka they come in ever smaller groups, and alone for their last delivery, so
/// that a bad record takes no other to the limit with it.
fn suspects_per_fetch(deliveries: i16, records: i64, settings: &ShareSettings) -> Option<i64> {
    let limit = settings.delivery_count_limit;
    let halvings = u32::try_from(deliveries - ((limit + 1) / 2).max(2)).ok()? + 1;
    Some(if deliveries + 1 >= limit { 1 } else { records.unbounded_shr(halvings).max(1) })
}
