//! The controllers' Raft quorum: its leader, and which voters are caught up.

use std::thread::sleep;
use std::time::{Duration, Instant};

use kafka_protocol::messages::DescribeQuorumRequest;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::describe_quorum_response::{
    Node, PartitionData as QuorumState, ReplicaState,
};
use penstock_core::NodeId;
use penstock_core::protocol::METADATA_TOPIC;

use crate::{Client, Error, Result, check, text};

/// A voter that has been silent this long is down. This is Kafka's default
/// `controller.quorum.fetch.timeout.ms`, within which a voter fetches several times.
const FETCH_TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(25);

pub struct Quorum {
    pub leader: NodeId,
    /// The voters, in order of id.
    pub voters: Vec<Voter>,
}

pub struct Voter {
    pub id: NodeId,
    pub state: VoterState,
    /// How many committed entries of the metadata log the voter lacks, as far as the leader knows.
    pub lag: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VoterState {
    Up,
    /// The voter responds to the leader, but lacks entries that were committed a while ago.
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
    pub fn unhealthy(&self) -> impl Iterator<Item = &Voter> {
        self.voters.iter().filter(|voter| voter.state != VoterState::Up)
    }

    /// How many more voters may stop before metadata can no longer change.
    pub fn spare_voters(&self) -> usize {
        (self.voters.len().saturating_sub(1) / 2).saturating_sub(self.unhealthy().count())
    }
}

impl Client {
    /// Describes the quorum. A voter is up only if the leader hears from it after this call began,
    /// so a voter that has just stopped is reported as down. The error is retriable if there may be
    /// no leader, and not if the cluster has no quorum or does not describe it.
    pub fn quorum(&mut self) -> Result<Quorum> {
        let (first, began) = (self.describe_quorum()?, Instant::now());
        let mut latest = first.clone();
        loop {
            let judged = latest.current_voters.iter().map(|voter| assess(voter, &first, &latest));
            let (mut voters, settled): (Vec<_>, Vec<_>) = judged.unzip();
            if !settled.contains(&false) || began.elapsed() > FETCH_TIMEOUT {
                voters.sort_by_key(|voter| voter.id);
                return Ok(Quorum { leader: NodeId(latest.leader_id.0), voters });
            }
            sleep(PAUSE);
            latest = self.describe_quorum()?;
        }
    }

    fn describe_quorum(&mut self) -> Result<QuorumState> {
        Ok(self.describe_quorum_and_nodes()?.0)
    }

    /// Sends DescribeQuorum to any broker, which forwards it to the active controller.
    pub(crate) fn describe_quorum_and_nodes(&mut self) -> Result<(QuorumState, Vec<Node>)> {
        let log = TopicData::default()
            .with_topic_name(text(METADATA_TOPIC))
            .with_partitions(vec![PartitionData::default()]);
        let response =
            self.call_last_responder(&DescribeQuorumRequest::default().with_topics(vec![log]))?;
        check(response.error_code, None, "the quorum")?;
        let log = response.topics.into_iter().flat_map(|topic| topic.partitions).next();
        let log = log.filter(|log| log.error_code == 0 && log.leader_id.0 >= 0);
        let log = log.ok_or_else(|| Error::Unavailable("the quorum has no leader".into()))?;
        Ok((log, response.nodes))
    }
}

/// When the leader described the quorum, by the leader's clock. Version 0 has no timestamps.
fn time_of(look: &QuorumState) -> Option<i64> {
    let leader = look.current_voters.iter().find(|voter| voter.replica_id == look.leader_id)?;
    Some(leader.last_fetch_timestamp).filter(|time| *time >= 0)
}

/// Returns a voter's state, and whether that state is certain without another DescribeQuorum.
fn assess(voter: &ReplicaState, first: &QuorumState, latest: &QuorumState) -> (Voter, bool) {
    let heard = voter.last_fetch_timestamp;
    let has_fetched = time_of(first).is_none_or(|began| heard > began);
    let is_long_silent = time_of(latest)
        .is_some_and(|now| now.saturating_sub(heard) > FETCH_TIMEOUT.as_millis() as i64);
    let state = match has_fetched && !is_long_silent {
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
    fn a_voter_is_up_once_it_has_fetched_all_that_was_committed_when_first_described() {
        let replica = |id: i32, heard, end| {
            let state = ReplicaState::default().with_replica_id(id.into());
            state.with_last_fetch_timestamp(heard).with_log_end_offset(end)
        };
        let look = |time, committed| {
            let look =
                QuorumState::default().with_leader_id(1.into()).with_high_watermark(committed);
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
            let (voter, is_settled) = assess(&replica(2, heard, end), &first, &latest);
            assert_eq!((voter.state, is_settled), verdict, "{times:?} {heard} {end}");
        }
    }
}
