//! One group: its offsets, and its members under either protocol. An empty group may change protocol.

use std::collections::BTreeSet;

use penstock_core::protocol::TRANSACTIONS_TOPIC;
use penstock_core::{ApiError, ErrorCode, Millis};
use serde::{Deserialize, Serialize};

use crate::classic::Classic;
use crate::consumer::Consumers;
use crate::offsets::{Committed, Offsets};
use crate::record::Change;
use crate::{
    Description, Identity, Listing, MAX_STORED_BYTES, Record, Request, Response, Token, Turn,
    refusal,
};

#[derive(Default)]
pub(crate) struct Group {
    membership: Membership,
    offsets: Offsets,
    pub timer: Option<Millis>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Membership {
    Classic(Classic),
    Consumer(Consumers),
}

impl Default for Membership {
    fn default() -> Self {
        Self::Classic(Classic::default())
    }
}

/// What either protocol keeps of its own history.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct History {
    /// Which member caused the last rebalance, and why.
    pub last_rebalance: String,
    pub last_rebalance_ms: i64,
    /// The group's record is out of date.
    #[serde(skip)]
    pub must_store: bool,
}

impl History {
    pub fn rebalance(&mut self, cause: String, turn: &Turn) {
        let (group, shown) =
            (turn.group.escape_debug().to_string(), cause.escape_debug().to_string());
        tracing::info!("group {group:.255} rebalances: {shown:.1000}");
        (self.last_rebalance, self.last_rebalance_ms) = (cause, turn.now.wall_ms);
    }
}

impl Group {
    /// Nothing of it is stored or held, so it does not exist.
    pub fn is_void(&self) -> bool {
        self.offsets.0.is_empty()
            && matches!(&self.membership, Membership::Classic(group) if group.is_unused())
    }

    fn is_empty(&self) -> bool {
        match &self.membership {
            Membership::Classic(group) => group.is_empty(),
            Membership::Consumer(group) => group.is_empty(),
        }
    }

    fn history(&mut self) -> &mut History {
        match &mut self.membership {
            Membership::Classic(group) => &mut group.history,
            Membership::Consumer(group) => &mut group.history,
        }
    }

    pub fn replay(&mut self, change: Change) {
        match (change, &mut self.membership) {
            (Change::Offset(partition, Some(committed)), _) => {
                drop(self.offsets.0.insert(partition, committed))
            }
            (Change::Offset(partition, None), _) => drop(self.offsets.0.remove(&partition)),
            (Change::Group(Some(Membership::Consumer(new))), Membership::Consumer(old)) => {
                old.replay(new)
            }
            (Change::Group(new), membership) => *membership = new.unwrap_or_default(),
            (Change::Member(id, member), Membership::Consumer(group)) => {
                group.replay_member(id, member)
            }
            // Compaction may have left a member's record ahead of its group's.
            (Change::Member(id, member @ Some(_)), membership) => {
                let mut group = Consumers::default();
                group.replay_member(id, member);
                *membership = Membership::Consumer(group);
            }
            (Change::Member(_, None), _) => {}
        }
    }

    pub fn resume(&mut self, turn: &mut Turn) {
        match &mut self.membership {
            Membership::Classic(group) => group.resume(turn),
            Membership::Consumer(group) => group.resume(turn),
        }
    }

    pub fn deadline(&self) -> Option<Millis> {
        match &self.membership {
            Membership::Classic(group) => group.deadline(),
            Membership::Consumer(group) => group.deadline(),
        }
    }

    pub fn tick(&mut self, turn: &mut Turn) {
        match &mut self.membership {
            Membership::Classic(group) => group.tick(turn),
            Membership::Consumer(group) => group.tick(turn),
        }
        self.store(turn);
    }

    fn store(&mut self, turn: &mut Turn) {
        if std::mem::take(&mut self.history().must_store) {
            turn.effects.records.push(Record::group(turn.group, Some(&self.membership)));
        }
    }

    /// `None` if the request is answered through `turn`, now or later.
    pub fn handle(
        &mut self,
        token: Token,
        request: Request,
        turn: &mut Turn,
    ) -> Result<Option<Response>, ApiError> {
        let outcome = self.decide(token, request, turn);
        self.store(turn);
        outcome
    }

    fn decide(
        &mut self,
        token: Token,
        request: Request,
        turn: &mut Turn,
    ) -> Result<Option<Response>, ApiError> {
        let (is_void, is_empty, id) = (self.is_void(), self.is_empty(), turn.group);
        let response = match (request, &mut self.membership) {
            (
                Request::Join(_)
                | Request::Sync { .. }
                | Request::Heartbeat(_)
                | Request::Leave(_)
                | Request::ConsumerHeartbeat(_),
                _,
            ) if id.is_empty() => {
                return Err(ErrorCode::InvalidGroupId.because("a group needs a name"));
            }
            (Request::Join(join), Membership::Classic(group)) => {
                return group.join(token, *join, turn);
            }
            (Request::Join(join), _) if is_empty => {
                // The join may come to nothing, and the offsets age from when the group emptied.
                // So that time is kept, and so is the stored group until this one replaces it.
                let mut fresh = Classic::default();
                fresh.history = std::mem::take(self.history());
                self.membership = Membership::Classic(fresh);
                return self.decide(token, Request::Join(join), turn);
            }
            (Request::Join(_), _) => return Err(refusal(ErrorCode::InconsistentGroupProtocol)),
            (
                Request::Sync { who, protocol_type, protocol, assignments },
                Membership::Classic(group),
            ) => {
                return group.sync(token, &who, (protocol_type, protocol), assignments, turn);
            }
            (Request::Heartbeat(who), Membership::Classic(group)) => {
                group.heartbeat(&who, turn).map(|()| Response::Done)?
            }
            (Request::Leave(all), Membership::Classic(group)) => Response::Each(
                all.into_iter()
                    .map(|(who, reason)| group.leave(&who, reason, turn).err())
                    .collect(),
            ),
            (Request::Leave(all), Membership::Consumer(group)) => {
                Response::Each(group.expel(all.iter().map(|(who, _)| who), turn))
            }
            (Request::Sync { .. } | Request::Heartbeat(_), _) => {
                return Err(refusal(ErrorCode::UnknownMemberId));
            }
            (Request::ConsumerHeartbeat(beat), Membership::Consumer(group)) => {
                group.heartbeat(*beat, turn)?
            }
            (Request::ConsumerHeartbeat(beat), _) if is_empty && beat.who.generation == 0 => {
                Consumers::check(&beat, turn)?;
                self.change_protocol(Membership::Consumer(Consumers::default()), turn);
                return self.decide(token, Request::ConsumerHeartbeat(beat), turn);
            }
            (Request::ConsumerHeartbeat(_), _) if is_empty => {
                return Err(refusal(ErrorCode::UnknownMemberId));
            }
            (Request::ConsumerHeartbeat(_), _) => {
                let cause =
                    format!("group {id} has members on the classic protocol; stop them first");
                return Err(ErrorCode::GroupIdNotFound.because(cause));
            }
            (Request::Commit { who, positions, retention_ms }, _) => {
                self.check_committer(&who, turn)?;
                let sizes = positions.iter().map(|(at, position)| position.stored_bytes(id, at));
                if sizes.sum::<usize>() > MAX_STORED_BYTES {
                    return Err(refusal(ErrorCode::InvalidCommitOffsetSize));
                }
                Response::Each(self.offsets.commit(positions, retention_ms, turn))
            }
            (Request::TxnOffsetCommit { who, positions, holder, serial }, _) => {
                self.check_transactional_committer(&who, turn)?;
                let (mut refusals, mut taken) = (Vec::new(), Vec::new());
                for (at, position) in positions {
                    let committed = Committed::new(&at, position, None, turn);
                    refusals.push(committed.as_ref().err().copied());
                    taken.extend(committed.map(|committed| (at, committed)));
                }
                turn.pending.add(
                    id,
                    (holder, serial),
                    taken,
                    turn.now.wall_ms,
                    &mut turn.effects.records,
                )?;
                Response::Each(refusals)
            }
            (Request::FetchOffsets { who, partitions, is_stable }, membership) => {
                if let (Membership::Consumer(group), false) = (membership, who.member.is_empty()) {
                    group.check_epoch(&who)?;
                }
                // A coordinator that has been replaced, and does not know, cannot commit this.
                if is_stable && turn.image.topic_named(TRANSACTIONS_TOPIC).is_some() {
                    turn.effects.records.push(Record::barrier());
                }
                let unstable = turn.pending.unstable(id).filter(|_| is_stable).cloned().collect();
                Response::Offsets(self.offsets.fetch(partitions, turn.image), unstable)
            }
            (Request::DeleteOffsets(_) | Request::Describe | Request::Delete, _) if is_void => {
                return Err(ErrorCode::GroupIdNotFound.because(format!("there is no group {id}")));
            }
            (Request::DeleteOffsets(partitions), _) => {
                let subscribed = self.subscribed(turn).ok_or(refusal(ErrorCode::NonEmptyGroup))?;
                let delete = |partition: &(String, i32)| match subscribed.contains(&partition.0) {
                    true => Some(ErrorCode::GroupSubscribedToTopic),
                    false => self.offsets.delete(partition, turn),
                };
                Response::Each(partitions.iter().map(delete).collect())
            }
            (Request::Describe, _) => Response::Described(self.describe(id)),
            (Request::Delete, _) if is_empty => {
                turn.pending.drop_where(id, |_, _| true, &mut turn.effects.records);
                self.offsets.delete_where(turn, |_, _| true);
                self.change_protocol(Membership::default(), turn);
                Response::Done
            }
            (Request::Delete, _) => return Err(refusal(ErrorCode::NonEmptyGroup)),
            (Request::List | Request::Mark(_), _) => unreachable!("those are for no one group"),
        };
        Ok(Some(response))
    }

    fn change_protocol(&mut self, fresh: Membership, turn: &mut Turn) {
        if !matches!(&self.membership, Membership::Classic(old) if old.is_unused()) {
            turn.effects.records.push(Record::group(turn.group, None));
        }
        self.membership = fresh;
    }

    fn check_committer(&mut self, who: &Identity, turn: &Turn) -> Result<(), ApiError> {
        let (is_from_outside, is_void) = (who.generation < 0 && self.is_empty(), self.is_void());
        match &mut self.membership {
            _ if is_from_outside => Ok(()),
            _ if is_void => Err(refusal(ErrorCode::GroupIdNotFound)),
            Membership::Classic(group) => group.check_committer(who, turn),
            Membership::Consumer(group) => group.check_epoch(who),
        }
    }

    /// Older producers cannot say whose offsets they commit, and a rebalance does not stop any.
    fn check_transactional_committer(
        &mut self,
        who: &Identity,
        turn: &Turn,
    ) -> Result<(), ApiError> {
        if who.generation < 0 && who.member.is_empty() && who.instance.is_none() {
            return Ok(());
        }
        self.check_committer(who, turn).or_else(|error| match error.code {
            ErrorCode::RebalanceInProgress => Ok(()),
            ErrorCode::GroupIdNotFound | ErrorCode::StaleMemberEpoch => {
                Err(refusal(ErrorCode::IllegalGeneration))
            }
            _ => Err(error),
        })
    }

    /// The topics that its members read. `None` if they speak a protocol that does not say.
    fn subscribed(&self, turn: &Turn) -> Option<BTreeSet<String>> {
        match &self.membership {
            Membership::Classic(group) => group.subscribed(),
            Membership::Consumer(group) => Some(group.subscribed(turn.image)),
        }
    }

    /// Offsets age once nobody reads their topic. An empty group goes with its last one.
    pub fn expire(&mut self, turn: &mut Turn) {
        let (subscribed, is_empty) = (self.subscribed(turn), self.is_empty());
        let emptied_ms = if is_empty { self.history().last_rebalance_ms } else { 0 };
        let (now_ms, usual_ms) = (turn.now.wall_ms, turn.config.offsets_retention_ms);
        self.offsets.delete_where(turn, |topic, committed| {
            let is_old = match committed.retention_ms {
                Some(own_ms) => now_ms - committed.wall_ms >= own_ms,
                None => now_ms - committed.wall_ms.max(emptied_ms) >= usual_ms,
            };
            is_old && subscribed.as_ref().is_some_and(|topics| !topics.contains(topic))
        });
        if is_empty && self.offsets.0.is_empty() && self.deadline().is_none() {
            self.change_protocol(Membership::default(), turn);
        }
    }

    pub fn listing(&self, id: &str) -> Listing {
        let (kind, protocol_type, state) = match &self.membership {
            Membership::Classic(group) => ("classic", &*group.protocol_type, group.state_name()),
            Membership::Consumer(group) => ("consumer", "consumer", group.state_name()),
        };
        Listing { id: id.into(), kind, protocol_type: protocol_type.into(), state }
    }

    fn describe(&self, id: &str) -> Description {
        let ((epoch, protocol, members), history) = match &self.membership {
            Membership::Classic(group) => (group.describe(), &group.history),
            Membership::Consumer(group) => (group.describe(), &group.history),
        };
        let last_rebalance = history.last_rebalance.clone();
        Description { listing: self.listing(id), epoch, protocol, last_rebalance, members }
    }
}
