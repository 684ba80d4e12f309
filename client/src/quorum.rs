//! The controllers' Raft quorum: who leads it, and which voters keep up.

use std::thread::sleep;
use std::time::{Duration, Instant};

use kafka_protocol::messages::DescribeQuorumRequest;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::describe_quorum_response::{PartitionData as Look, ReplicaState};
use penstock_core::NodeId;
use penstock_core::protocol::METADATA_TOPIC;

use crate::error::check;
use crate::{Client, Error, Result, text};

/// Kafka's `controller.quorum.fetch.timeout.ms`. A voter speaks several times in it.
const SILENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(25);

pub struct Quorum {
    pub leader: NodeId,
    /// In order of id.
    pub voters: Vec<Voter>,
}

pub struct Voter {
    pub id: NodeId,
    pub state: VoterState,
    /// The committed entries of the metadata log that it lacks, as far as the leader knows.
    pub lag: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VoterState {
    Up,
    /// It answers the leader, but lacks entries that were committed a while ago.
    Lagging,
    Down,
}

impl VoterState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Lagging => "lagging",
            Self::Down => "down",
        }
    }
}

impl Quorum {
    /// The voters that are not up.
    pub fn ailing(&self) -> impl Iterator<Item = &Voter> {
        self.voters.iter().filter(|voter| voter.state != VoterState::Up)
    }

    /// How many more voters may stop before metadata can no longer change.
    pub fn spare_voters(&self) -> usize {
        (self.voters.len().saturating_sub(1) / 2).saturating_sub(self.ailing().count())
    }
}

impl Client {
    /// A voter is up only if the leader hears from it after this call began, so that one which has
    /// just stopped does not pass. The error is retriable if there may be no leader, and not if the
    /// cluster has no quorum or will not describe it.
    pub fn quorum(&mut self) -> Result<Quorum> {
        let (first, began) = (self.look_at_quorum()?, Instant::now());
        let mut latest = first.clone();
        loop {
            let judged = latest.current_voters.iter().map(|voter| judge(voter, &first, &latest));
            let (mut voters, settled): (Vec<_>, Vec<_>) = judged.unzip();
            if !settled.contains(&false) || began.elapsed() > SILENCE {
                voters.sort_by_key(|voter| voter.id);
                return Ok(Quorum { leader: NodeId(latest.leader_id.0), voters });
            }
            sleep(PAUSE);
            latest = self.look_at_quorum()?;
        }
    }

    /// Metadata's "controller" is any broker that will forward to the real one.
    fn look_at_quorum(&mut self) -> Result<Look> {
        let log = TopicData::default()
            .with_topic_name(text(METADATA_TOPIC))
            .with_partitions(vec![PartitionData::default()]);
        let reply = self.call_guide(&DescribeQuorumRequest::default().with_topics(vec![log]))?;
        check(reply.error_code, None, "the quorum")?;
        let log = reply.topics.into_iter().flat_map(|topic| topic.partitions).next();
        let log = log.filter(|log| log.error_code == 0 && log.leader_id.0 >= 0);
        log.ok_or_else(|| Error::Unavailable("the quorum has no leader".into()))
    }
}

/// When a look was taken, by the clock of its timestamps. Version 0 has none.
fn time_of(look: &Look) -> Option<i64> {
    let leader = look.current_voters.iter().find(|voter| voter.replica_id == look.leader_id)?;
    Some(leader.last_fetch_timestamp).filter(|time| *time >= 0)
}

/// Also tells whether there is no need to look again.
fn judge(voter: &ReplicaState, first: &Look, latest: &Look) -> (Voter, bool) {
    let heard = voter.last_fetch_timestamp;
    let has_spoken = time_of(first).is_none_or(|began| heard > began);
    let is_long_silent =
        time_of(latest).is_some_and(|now| now.saturating_sub(heard) > SILENCE.as_millis() as i64);
    let state = match has_spoken && !is_long_silent {
        _ if voter.replica_id == latest.leader_id => VoterState::Up,
        true if voter.log_end_offset >= first.high_watermark => VoterState::Up,
        true => VoterState::Lagging,
        false => VoterState::Down,
    };
    let lag = latest.high_watermark.saturating_sub(voter.log_end_offset.max(0)).max(0) as u64;
    let is_settled = state == VoterState::Up || is_long_silent;
    (Voter { id: NodeId(voter.replica_id.0), state, lag }, is_settled)
}

#[cfg(test)]
mod tests {
    use super::VoterState::*;
    use super::*;

    #[test]
    fn a_voter_is_up_once_it_has_spoken_and_holds_what_was_committed_at_the_first_look() {
        let replica = |id: i32, heard, end| {
            let state = ReplicaState::default().with_replica_id(id.into());
            state.with_last_fetch_timestamp(heard).with_log_end_offset(end)
        };
        let look = |time, committed| {
            let look = Look::default().with_leader_id(1.into()).with_high_watermark(committed);
            look.with_current_voters(vec![replica(1, time, committed)])
        };
        for (times, heard, end, verdict) in [
            ([9000, 9100], 9050, 10, (Up, true)),
            ([9000, 9100], 9050, 9, (Lagging, false)),
            ([9000, 9100], 8990, 10, (Down, false)),
            ([9000, 9000], 6000, 10, (Down, true)),
            ([9000, 9000], -1, -1, (Down, true)),
            ([-1, -1], -1, 10, (Up, true)),
            ([-1, -1], -1, 9, (Lagging, false)),
        ] {
            let (first, latest) = (look(times[0], 10), look(times[1], 20));
            let (voter, is_settled) = judge(&replica(2, heard, end), &first, &latest);
            assert_eq!((voter.state, is_settled), verdict, "{times:?} {heard} {end}");
        }
    }
}
