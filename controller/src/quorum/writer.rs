//! Writes on their way to the disk, and the messages that must not leave before them. One write is
//! out at a time and later ones merge, so a slow disk builds no queue.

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
    /// The last of Raft's readies that it covers.
    pub ready: u64,
    pub held: Vec<Message>,
    /// Whether it changes the term or the vote.
    pub has_vote: bool,
    /// Whether a change to the quorum would be forgotten without it.
    pub has_roster: bool,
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

    pub fn is_writing_roster(&self) -> bool {
        self.unfinished().any(|batch| batch.has_roster)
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
