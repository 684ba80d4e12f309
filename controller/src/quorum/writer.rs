//! Raft log writes in progress, and the messages that must wait for them. One write is in flight at
//! a time and later writes merge, so a slow disk builds no queue.

use penstock_core::Millis;
use penstock_core::metadata::RaftState;
use raft::eraftpb::Message;

#[derive(Default)]
pub(super) struct Writer {
    seq: u64,
    out: Option<Batch>,
    next: Option<(RaftState, Batch)>,
}

#[derive(Default)]
pub(super) struct Batch {
    /// The number of the last `Ready` that the write covers.
    pub ready: u64,
    pub held: Vec<Message>,
    /// Whether the write changes the term or the vote.
    pub has_vote: bool,
    /// Whether a crash before the write would lose a change to the voter set.
    pub has_voter_set: bool,
    pub started_at: Millis,
}

impl Writer {
    pub fn queue(&mut self, write: RaftState) -> &mut Batch {
        let (merged, batch) = self.next.get_or_insert_default();
        merged.merge(write);
        batch
    }

    /// The batch that completes after all that is queued, or `None` if everything is durable.
    pub fn last(&mut self) -> Option<&mut Batch> {
        self.next.as_mut().map(|next| &mut next.1).or(self.out.as_mut())
    }

    fn unfinished(&self) -> impl Iterator<Item = &Batch> {
        self.out.iter().chain(self.next.iter().map(|next| &next.1))
    }

    pub fn is_writing_vote(&self) -> bool {
        self.unfinished().any(|batch| batch.has_vote)
    }

    pub fn is_writing_voter_set(&self) -> bool {
        self.unfinished().any(|batch| batch.has_voter_set)
    }

    /// How long the write in flight has taken so far.
    pub fn pending_ms(&self, now: Millis) -> Millis {
        self.out.as_ref().map_or(0, |batch| now - batch.started_at)
    }

    pub fn start(&mut self, now: Millis) -> Option<(u64, RaftState)> {
        let (write, batch) = self.next.take_if(|_| self.out.is_none())?;
        self.out = Some(Batch { started_at: now, ..batch });
        self.seq += 1;
        Some((self.seq, write))
    }

    pub fn finish(&mut self, seq: u64) -> Option<Batch> {
        self.out.take_if(|_| seq == self.seq)
    }
}
