//! Switches that disable one rule, so that the simulator can show that it detects the loss.
//! Without the `sabotage` feature no rule can be disabled.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// A follower finds where it diverges by leader epoch.
    EpochTruncation,
    /// The high watermark waits for both the old and the proposed ISR.
    IsrUnion,
    /// A broker that did not shut down cleanly is assumed to have lost records.
    UncleanRestart,
    /// A partition leader verifies a transaction with its coordinator before the first append.
    Verification,
    /// A late or repeated marker is recognized by its serial, and ends no transaction.
    MarkerSerial,
    /// Recovery allows an offset gap where the checkpoint records compaction.
    RecordedGaps,
    /// A gap anywhere else is damage.
    GapCheck,
    /// A replica that was moved away and back starts with an empty log.
    FreshAssignment,
    /// A directory is deleted only on a record of its deletion, never for being unknown.
    RecordedDeletion,
    /// Only a name that Penstock could have made marks a directory for removal.
    OwnTrashOnly,
    /// A fault in the synced part of the Raft log is damage, not a torn write.
    RaftRecoveryPoint,
    /// Recovery writes again what it finds past the recovery point, in case a sync has failed.
    RewrittenTail,
    /// No sync of a log overlaps another or follows a failed one.
    SyncExclusion,
    /// Bytes from the device are verified before they are served.
    VerifiedReads,
    /// The controller applies the `min.insync.replicas` of the brokers' files.
    BrokersMinIsr,
    /// A transactional request is refused on a connection that its client has abandoned.
    LateRequests,
    /// An EndTxn of transactions v2 bumps the epoch, which fences the transaction's late requests.
    EpochBump,
    /// A partition that a produce has added to a transaction gets that transaction's marker.
    ImplicitAdd,
    /// A fetch does not wait for a slow read, and replicas that catch up have their own fetcher.
    DeferredReads,
    /// A directory whose I/O is overdue gives up its leaderships.
    IoTimeout,
    /// A coordinator keeps its state when a commit times out.
    KeptCoordinator,
    /// A new leader takes an unknown producer's retry if its first records may have been deleted.
    IdleProducer,
    /// A move between log directories copies a truncated segment again.
    RecopiedSegments,
    /// A share partition's state is stored before a record is delivered or its acknowledgement is
    /// answered.
    StoredShareState,
    /// A coordinator takes a share partition's state only from the leader that read it last.
    StateEpoch,
    /// A share partition's stored state lists the records that are in flight.
    StoredInFlight,
    /// A segment of a tiered partition leaves the disk only after its upload is committed.
    UploadFirst,
    /// A sweep spares the objects of manifests that are later than its own.
    SweepSerial,
    /// A link compares its last batch with the source's before it copies on.
    LinkOverlap,
    /// A promoted partition's leader aborts the transactions that the copy has left open.
    PromotionAborts,
    /// The leader of a reversed link truncates what the source never copied.
    ReversalTruncation,
    /// A replica that has moved to another shard takes each shard's forwarded requests first.
    OrderedMoves,
}

#[cfg(feature = "sabotage")]
thread_local! {
    static REMOVED: std::cell::Cell<Option<Rule>> = const { std::cell::Cell::new(None) };
}

/// Disables a rule on this thread, and enables all the others.
#[cfg(feature = "sabotage")]
pub fn remove(rule: Option<Rule>) {
    REMOVED.set(rule);
}

#[cfg(feature = "sabotage")]
pub fn is_removed(rule: Rule) -> bool {
    REMOVED.get() == Some(rule)
}

#[cfg(not(feature = "sabotage"))]
pub const fn is_removed(_: Rule) -> bool {
    false
}
