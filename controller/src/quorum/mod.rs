//! One controller's part in the Raft quorum, and the only user of the `raft` crate. No vote or
//! acknowledgement is sent before it is durable, and no liveness message waits for the disk.

mod message;
mod store;
mod timer;
mod voter_set;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;

use penstock_core::metadata::{
    self, Entry, FeatureLevel, Image, Member, RaftId, RaftState, Record, Snapshot,
};
use penstock_core::{Endpoint, Millis, NodeId};
use raft::eraftpb::{Message, MessageType};
use raft::{RawNode, Ready, StateRole};

pub(crate) use self::message::RaftMessage;
use self::store::Store;
pub(crate) use self::store::replay;
use self::writer::{Batch, Writer};
use crate::duplicate_id::DuplicateIdDetector;
use crate::{QuorumReplica, QuorumReport};

/// The term and index of the snapshot that all initial voters start from.
const INITIAL: u64 = 1;
/// The leader lease: Raft ignores candidates for this many ticks after it heard from its leader.
const LEASE_TICKS: usize = 2;

#[derive(Clone)]
pub(crate) struct QuorumConfig {
    /// The voters that the settings or the formatting list, in order of id.
    pub listed: Arc<[NodeId]>,
    pub election_ms: Millis,
    pub snapshot_bytes: u64,
}

pub(crate) struct Quorum {
    id: RaftId,
    /// The voters that this node's settings list.
    listed: Arc<[NodeId]>,
    raw: RawNode<Store>,
    writer: Writer,
    /// The image with the committed entries that Raft withholds until this node's disk has them.
    ahead: Option<Arc<Image>>,
    outgoing: Vec<RaftMessage>,
    rng: fastrand::Rng,
    election_ms: Millis,
    snapshot_bytes: u64,
    /// Whether the disk holds this node's id.
    durable: bool,
    /// Whether this node has logged that its log lost acknowledged entries.
    has_reported_loss: bool,
    /// When a leader sends its next heartbeat, or any other node starts its next election.
    timer_at: Millis,
    /// When the leader lease ends. Candidates are ignored until then.
    lease_until: Millis,
    leader_since: Millis,
    /// When a leader gives up a transfer of its role.
    transfer_until: Option<Millis>,
    /// The rounds of pre-votes since there was a leader. `vote_rounds` counts the rounds of votes.
    pre_vote_rounds: u32,
    vote_rounds: u32,
    /// The state, term and vote that the timer was set for.
    role: (StateRole, u64, u64),
    heard: BTreeMap<RaftId, Millis>,
    predecessor: Option<RaftId>,
    duplicate_ids: DuplicateIdDetector<RaftId>,
}

/// The log that an initial voter starts with, which differs between voters only in the id.
pub(crate) fn initial_state(node: NodeId, voters: &[(NodeId, Endpoint)]) -> RaftState {
    let member = |(node, endpoint): &(NodeId, Endpoint)| Member {
        raft_id: RaftId::initial(*node),
        endpoint: endpoint.clone(),
        votes: true,
    };
    let quorum = voters.iter().map(member).collect();
    let image = Arc::new(Image { index: INITIAL, quorum, ..Image::default() });
    RaftState {
        id: Some(RaftId::initial(node)),
        term: INITIAL,
        commit: INITIAL,
        snapshot: Some(Snapshot { term: INITIAL, image }),
        ..RaftState::default()
    }
}

/// Drops the committed entries from the front of an append. Raft ignores an append that starts below
/// the commit index, and a leader repeats one until it is acknowledged, which a hung disk prevents.
fn skip_committed(message: &mut Message, committed: u64) {
    let count = message.entries.iter().take_while(|entry| entry.index <= committed).count();
    if let Some(last) = message.entries.as_slice()[..count].last() {
        (message.index, message.log_term) = (last.index, last.term);
        message.entries = message.entries.as_slice()[count..].into();
    }
}

impl Quorum {
    /// Starts Raft from `state`, which must have an id, and is written first unless `durable`.
    pub fn new(
        state: RaftState,
        durable: bool,
        config: &QuorumConfig,
        rng: fastrand::Rng,
        now: Millis,
    ) -> Self {
        let id = state.id.expect("a quorum member has an id");
        let mut writer = Writer::default();
        if !durable {
            writer.queue(state.clone());
        }
        let store = Store::new(state);
        let raft_config = raft::Config {
            id: id.0,
            applied: store.image.index,
            election_tick: LEASE_TICKS,
            heartbeat_tick: 1,
            check_quorum: true,
            pre_vote: true,
            max_size_per_msg: 512 << 10,
            max_inflight_msgs: 64,
            ..raft::Config::default()
        };
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let raw = RawNode::new(&raft_config, store, &logger).expect("the log holds a sound quorum");
        Self {
            id,
            listed: config.listed.clone(),
            role: (raw.raft.state, raw.raft.term, raw.raft.vote),
            raw,
            writer,
            ahead: None,
            outgoing: Vec::new(),
            rng,
            election_ms: config.election_ms,
            snapshot_bytes: config.snapshot_bytes,
            durable,
            has_reported_loss: false,
            timer_at: now,
            lease_until: 0,
            leader_since: now,
            transfer_until: None,
            pre_vote_rounds: 0,
            vote_rounds: 0,
            heard: BTreeMap::new(),
            predecessor: None,
            duplicate_ids: DuplicateIdDetector::new(3 * config.election_ms),
        }
    }

    pub fn id(&self) -> RaftId {
        self.id
    }

    pub fn image(&self) -> &Arc<Image> {
        &self.raw.store().image
    }

    /// The image, unless it shows a voter set that this node would forget in a crash. An operator
    /// who sees a voter restored may go on to replace the next disk.
    pub fn image_to_publish(&self) -> Option<&Arc<Image>> {
        (!self.writer.is_writing_voter_set()).then(|| self.ahead.as_ref().unwrap_or(self.image()))
    }

    pub fn is_durable(&self) -> bool {
        self.durable
    }

    /// Whether this node may have taken part in an election.
    pub fn has_begun(&self) -> bool {
        self.raw.raft.term > INITIAL || self.id != RaftId::initial(self.id.node())
    }

    /// Whether this node is a voter and has a leader, and so need not ask to join.
    pub fn is_voter_with_leader(&self) -> bool {
        self.raw.raft.promotable() && self.leader().is_some()
    }

    pub fn leader(&self) -> Option<NodeId> {
        let leader = self.raw.raft.leader_id;
        (leader != raft::INVALID_ID).then(|| RaftId(leader).node())
    }

    pub fn is_leader(&self) -> bool {
        self.raw.raft.state == StateRole::Leader
    }

    /// The term, while this node leads, takes proposals and has applied all earlier terms' entries.
    pub fn leading_term(&self) -> Option<u64> {
        let raft = &self.raw.raft;
        let leads = self.is_leader() && raft.lead_transferee.is_none();
        (leads && self.raw.store().applied_term() == raft.term).then_some(raft.term)
    }

    /// Takes the last leader that this node followed, and when it last heard from that leader.
    pub fn take_predecessor(&mut self) -> Option<(NodeId, Millis)> {
        let id = self.predecessor.take()?;
        Some((id.node(), *self.heard.get(&id)?))
    }

    pub fn election_ms(&self) -> Millis {
        self.election_ms
    }

    pub fn last_index(&self) -> u64 {
        self.raw.raft.raft_log.last_index()
    }

    /// The applied entries after `index`, unless some are compacted.
    pub fn applied_after(&self, index: u64) -> Option<&[Entry]> {
        self.raw.store().applied_after(index)
    }

    /// Appends one entry. There must be a [`leading_term`](Self::leading_term).
    pub fn propose(&mut self, level: FeatureLevel, records: Vec<Record>) {
        let bytes = if records.is_empty() { Vec::new() } else { metadata::encode(level, &records) };
        self.raw.propose(bytes, Vec::new()).expect("a leader takes proposals");
    }

    /// Sends heartbeats at once, since a new link may reach a follower that knows of no leader.
    pub fn ping(&mut self) {
        self.raw.ping();
    }

    /// When a member was last heard from. A new leader counts from its own election.
    fn heard_at(&self, id: RaftId, now: Millis) -> Millis {
        let heard_at = self.heard.get(&id).copied().unwrap_or_default();
        if id == self.id { now } else { heard_at.max(self.leader_since) }
    }

    /// Whether a member was heard from within the election timeout.
    fn is_present(&self, id: RaftId, now: Millis) -> bool {
        now < self.heard_at(id, now) + self.election_ms
    }

    fn matched(&self, id: RaftId) -> u64 {
        self.raw.raft.prs().get(id.0).map_or(0, |progress| progress.matched)
    }

    /// Whether the log and the vote are on disk, as they must be to campaign or to win.
    fn is_persisted(&self) -> bool {
        self.raw.raft.raft_log.persisted == self.last_index() && !self.writer.is_writing_vote()
    }

    pub fn receive(&mut self, message: RaftMessage, now: Millis) {
        use MessageType::*;
        let (from, log) = (message.from, &self.raw.raft.raft_log);
        let (own_term, last_index) = (self.raw.raft.term, log.last_index());
        if message.to != self.id {
            // The message is for this node's previous incarnation.
            return;
        }
        if matches!(&self.image().quorum[..], [only] if only.raft_id == self.id) {
            // A sole member has no peer, so the sender has another log, in which this id also occurs.
            return;
        }
        if message.outruns(own_term, last_index) {
            if !std::mem::replace(&mut self.has_reported_loss, true) {
                tracing::error!(
                    "this voter's metadata log lacks entries that it had acknowledged, as if \
                     restored from an older copy; stop it, empty its directories, and format it \
                     again with the cluster's id"
                );
            }
            return;
        }
        let Some(mut message) = message.into_raft(own_term, last_index) else { return };
        skip_committed(&mut message, log.committed);
        let kind = message.msg_type;
        match kind {
            MsgRequestVoteResponse if !self.is_persisted() => return,
            MsgTimeoutNow if log.applied + 1 < log.first_index() => return,
            _ => {}
        }
        if self.image().quorum.iter().any(|member| member.raft_id == from) {
            self.heard.insert(from, now);
        }
        let has_lease = self.is_leader() || now < self.lease_until;
        self.raw.raft.election_elapsed = if has_lease { 0 } else { LEASE_TICKS };
        let term = message.term;
        if self.raw.step(message).is_err() {
            return;
        }
        self.note_role(now);
        let from_leader = (self.raw.raft.term, self.raw.raft.leader_id) == (term, from.0);
        if from_leader && matches!(kind, MsgAppend | MsgHeartbeat | MsgSnapshot) {
            self.note_leader_contact(from, now);
        }
    }

    pub fn take_write(&mut self, now: Millis) -> Option<(u64, RaftState)> {
        self.writer.start(now)
    }

    pub fn persisted(&mut self, seq: u64, now: Millis) {
        let Some(batch) = self.writer.finish(seq) else { return };
        self.durable = true;
        self.raw.on_persist_ready(batch.ready);
        batch.held.into_iter().for_each(|message| self.send(message));
        if batch.has_vote && !self.is_leader() {
            // The election continues only now, and other disks may be as slow as this one.
            self.timer_at = self.timer_at.max(now + 2 * (now - batch.started_at));
        }
    }

    pub fn take_messages(&mut self) -> Vec<RaftMessage> {
        std::mem::take(&mut self.outgoing)
    }

    fn send(&mut self, message: Message) {
        if message.msg_type == MessageType::MsgSnapshot {
            // Links keep order, so the next append finds out whether the snapshot arrived.
            self.raw.report_snapshot(message.to, raft::SnapshotStatus::Finish);
        }
        self.outgoing.extend(RaftMessage::from_raft(message));
    }

    /// Processes everything that Raft has ready. An error is a reason to stop the node.
    pub fn drive(&mut self, now: Millis) -> Result<(), String> {
        loop {
            let applied = self.image().index.min(self.raw.raft.raft_log.persisted);
            self.raw.advance_apply_to(applied);
            self.review_learners(now);
            if !self.raw.has_ready() {
                break;
            }
            let mut ready = self.raw.ready();
            self.stage(&mut ready)?;
            let committed = ready.take_committed_entries();
            self.release(ready);
            for entry in committed.into_iter().map(store::from_raft) {
                let before = entry.changes_quorum.then(|| self.image().quorum.clone());
                let level = self.image().level;
                self.raw.mut_store().apply(&entry)?;
                if self.image().level > level {
                    // A write at the new level makes an older release reject the file untouched.
                    self.queue(None, Vec::new());
                }
                before.map_or(Ok(()), |before| self.apply_voter_set(&before, now))?;
            }
        }
        if let Some((snapshot, entries)) = self.raw.mut_store().compact(self.snapshot_bytes) {
            self.queue(Some(snapshot), entries);
        }
        self.apply_ahead_of_disk(now)
    }

    /// Keeps the node's view of the cluster current while its Raft log's disk hangs, so that its
    /// other disks can go on serving. A committed entry is already durable on a majority.
    fn apply_ahead_of_disk(&mut self, now: Millis) -> Result<(), String> {
        let (store, committed) = (self.raw.store(), self.raw.raft.raft_log.committed);
        self.ahead.take_if(|ahead| ahead.index <= store.image.index);
        if self.writer.pending_ms(now) < self.election_ms / 5 {
            return Ok(());
        }
        let applied = self.ahead.as_ref().unwrap_or(&store.image).index;
        let entries = store.after(applied).unwrap_or_default().iter();
        entries
            .take_while(|entry| entry.index <= committed && !entry.changes_quorum)
            .try_for_each(|it| replay(self.ahead.get_or_insert_with(|| store.image.clone()), it))
    }

    /// Puts a `Ready`'s snapshot and entries in the store, and queues them for the disk.
    fn stage(&mut self, ready: &mut Ready) -> Result<(), String> {
        let mut snapshot = None;
        if !ready.snapshot().is_empty() {
            let image = metadata::decode(&ready.snapshot().data);
            let image = image.map_err(|why| format!("cannot load a metadata snapshot: {why}"))?;
            let term = ready.snapshot().get_metadata().term;
            self.raw.mut_store().restore(snapshot.insert(Snapshot { term, image }));
            let index = self.image().index;
            tracing::info!("loaded the metadata up to entry {index} from a snapshot");
        }
        let entries: Vec<_> = ready.take_entries().into_iter().map(store::from_raft).collect();
        self.raw.mut_store().append(&entries);
        if ready.must_sync() {
            let has_vote = self.raw.mut_store().note_vote(ready.hs());
            let has_voter_set = snapshot.is_some();
            let batch = self.queue(snapshot, entries);
            batch.has_vote |= has_vote;
            batch.has_voter_set |= has_voter_set;
        }
        Ok(())
    }

    fn queue(&mut self, snapshot: Option<Snapshot>, entries: Vec<Entry>) -> &mut Batch {
        let raft = &self.raw.raft;
        let vote = (raft.vote != raft::INVALID_ID).then_some(RaftId(raft.vote));
        let (id, term, commit) = (Some(self.id), raft.term, raft.raft_log.committed);
        let level = self.image().level;
        self.writer.queue(RaftState { level, id, term, vote, commit, snapshot, entries })
    }

    /// Sends a `Ready`'s messages, or holds them behind the writes that they depend on.
    fn release(&mut self, mut ready: Ready) {
        use MessageType::*;
        let (mut free, mut held) = (ready.take_messages(), ready.take_persisted_messages());
        if self.writer.is_writing_vote() {
            held.append(&mut free);
        }
        // These messages promise nothing, and holding them would make a slow disk look dead.
        let liveness = [MsgHeartbeatResponse, MsgRequestPreVote, MsgRequestPreVoteResponse];
        free.extend(held.extract_if(.., |it| liveness.contains(&it.msg_type)));
        let number = ready.number();
        self.raw.advance_append_async(ready);
        match self.writer.last() {
            Some(batch) => {
                batch.ready = number;
                batch.held.append(&mut held);
            }
            None => self.raw.on_persist_ready(number),
        }
        free.into_iter().chain(held).for_each(|message| self.send(message));
    }

    pub fn report(&self, now: Millis) -> QuorumReport {
        let replicas = |votes: bool| {
            let members = self.image().quorum.iter().filter(|member| member.votes == votes);
            let replicas = members.map(|member| QuorumReplica {
                node: member.raft_id.node(),
                raft_id: Some(member.raft_id),
                endpoint: Some(member.endpoint.clone()),
                log_end: self.matched(member.raft_id) + 1,
                silent_ms: now - self.heard_at(member.raft_id, now),
            });
            replicas.collect()
        };
        QuorumReport {
            leader: self.id.node(),
            term: self.raw.raft.term,
            high_watermark: self.raw.raft.raft_log.committed + 1,
            voters: replicas(true),
            observers: replicas(false),
        }
    }
}
