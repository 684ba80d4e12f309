//! The wire form of Raft's messages. The `raft` crate panics on some messages that no correct peer
//! sends, so each message is checked against the log first.

use bytes::Bytes;
use penstock_core::metadata::{self, Entry, Image, RaftId};
use raft::eraftpb::{Message, MessageType};
use serde::{Deserialize, Serialize};

use super::store;

/// A bound far above any real term or index, and far from overflow.
const LIMIT: u64 = 1 << 60;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RaftMessage {
    pub from: RaftId,
    pub to: RaftId,
    term: u64,
    commit: u64,
    body: Body,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Body {
    Append { after: (u64, u64), entries: Vec<Entry> },
    Appended { index: u64, rejected: Option<(u64, u64)> },
    Heartbeat,
    HeartbeatResponse,
    VoteRequest { pre: bool, last: (u64, u64), commit_term: u64, transfer: bool },
    Vote { pre: bool, reject: bool, commit_term: u64 },
    Snapshot { term: u64, image: Bytes },
    TimeoutNow,
}

impl RaftMessage {
    pub(crate) fn from_raft(mut m: Message) -> Option<Self> {
        use MessageType::*;
        let (at, commit_term) = ((m.index, m.log_term), m.commit_term);
        let pre = matches!(m.msg_type, MsgRequestPreVote | MsgRequestPreVoteResponse);
        let body = match m.msg_type {
            MsgAppend => {
                let entries = m.take_entries().into_iter().map(store::from_raft).collect();
                Body::Append { after: at, entries }
            }
            MsgAppendResponse => {
                let rejected = m.reject.then_some((m.reject_hint, m.log_term));
                Body::Appended { index: m.index, rejected }
            }
            MsgHeartbeat => Body::Heartbeat,
            MsgHeartbeatResponse => Body::HeartbeatResponse,
            MsgRequestVote | MsgRequestPreVote => {
                Body::VoteRequest { pre, last: at, commit_term, transfer: !m.context.is_empty() }
            }
            MsgRequestVoteResponse | MsgRequestPreVoteResponse => {
                Body::Vote { pre, reject: m.reject, commit_term }
            }
            MsgSnapshot => {
                let snapshot = m.take_snapshot();
                Body::Snapshot { term: snapshot.get_metadata().term, image: snapshot.data }
            }
            MsgTimeoutNow => Body::TimeoutNow,
            _ => return None,
        };
        Some(Self { from: RaftId(m.from), to: RaftId(m.to), term: m.term, commit: m.commit, body })
    }

    /// Whether the leader assumes more of the log than a node in `own_term` has. Only a heartbeat
    /// shows this, since its commit index is one that the node has acknowledged.
    pub(super) fn outruns(&self, own_term: u64, last_index: u64) -> bool {
        matches!(self.body, Body::Heartbeat) && self.term >= own_term && self.commit > last_index
    }

    /// Converts the message, or returns `None` if it is invalid for a node in `own_term` with this
    /// `last_index`. Raft panics on a message that [outruns](Self::outruns) the log: drop it first.
    pub(super) fn into_raft(self, own_term: u64, last_index: u64) -> Option<Message> {
        use MessageType::*;
        let Self { from, to, term, commit, body } = self;
        let mut m = Message { from: from.0, to: to.0, term, commit, ..Default::default() };
        let mut valid = (1..LIMIT).contains(&term) && from.0 != raft::INVALID_ID && from != to;
        m.msg_type = match body {
            Body::Append { after, entries } => {
                valid &= after.0 < LIMIT && follow_on(after, &entries, term);
                (m.index, m.log_term) = after;
                m.entries = entries.iter().map(store::to_raft).collect();
                MsgAppend
            }
            Body::Appended { index, rejected } => {
                (m.index, m.reject) = (index, rejected.is_some());
                (m.reject_hint, m.log_term) = rejected.unwrap_or_default();
                valid &= term != own_term || index.max(m.reject_hint) <= last_index;
                MsgAppendResponse
            }
            Body::Heartbeat => MsgHeartbeat,
            Body::HeartbeatResponse => MsgHeartbeatResponse,
            Body::VoteRequest { pre, last, commit_term, transfer } => {
                ((m.index, m.log_term), m.commit_term) = (last, commit_term);
                m.context = if transfer { raft::CAMPAIGN_TRANSFER.into() } else { Bytes::new() };
                if pre { MsgRequestPreVote } else { MsgRequestVote }
            }
            Body::Vote { pre, reject, commit_term } => {
                (m.reject, m.commit_term) = (reject, commit_term);
                if pre { MsgRequestPreVoteResponse } else { MsgRequestVoteResponse }
            }
            Body::Snapshot { term: last_term, image: data } => {
                let image = metadata::decode(&data).ok().filter(is_valid)?;
                valid &= (1..=term).contains(&last_term);
                m.set_snapshot(store::to_raft_snapshot(&image, last_term, data));
                MsgSnapshot
            }
            Body::TimeoutNow => MsgTimeoutNow,
        };
        valid.then_some(m)
    }
}

/// Whether indexes are consecutive and terms never fall. No log has a term of 0.
fn follow_on(after: (u64, u64), entries: &[Entry], term: u64) -> bool {
    let last = entries.iter().try_fold(after, |(index, term), entry| {
        (entry.index == index + 1 && entry.term >= term).then_some((entry.index, entry.term))
    });
    after.1 > 0 && last.is_some_and(|last| last.1 <= term)
}

fn is_valid(image: &Image) -> bool {
    (1..LIMIT).contains(&image.index) && super::voter_set::is_valid(&image.quorum)
}
