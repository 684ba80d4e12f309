//! Every drill, with its settings, its faults and its recommendation.

use super::faults::{self, Script};
use super::{disk_faults, quorum_faults};
use crate::{Acks, Settings};

pub struct Drill {
    pub name: &'static str,
    pub about: &'static str,
    /// What the brokers' files add. `{id}` stands for the broker's id.
    pub(super) broker_settings: &'static [(&'static str, &'static str)],
    /// Whether the brokers are the voters, in place of a dedicated controller.
    pub(super) brokers_vote: bool,
    pub(super) acts: &'static [Setup],
    /// The settings that prevent the damage, and why.
    pub(super) remedy: (&'static [(&'static str, &'static str)], &'static str),
}

pub(super) struct Setup {
    replication_factor: u16,
    min_isr: u16,
    acks: Acks,
    idempotence: bool,
    allows_unclean: bool,
    pub faults: &'static [Script],
}

const SAFE: Setup = Setup {
    replication_factor: 3,
    min_isr: 2,
    acks: Acks::All,
    idempotence: true,
    allows_unclean: false,
    faults: &[],
};

const ACKS: (&str, &str) = ("acks", "all");
const IDEMPOTENCE: (&str, &str) = ("enable.idempotence", "true");
const REPLICATION_FACTOR: (&str, &str) = ("replication.factor", "3");
const MIN_ISR: (&str, &str) = ("min.insync.replicas", "2");
const CLEAN: (&str, &str) = ("unclean.leader.election.enable", "false");

pub static DRILLS: [Drill; 9] = [
    Drill {
        name: "acks-0",
        about: "With acks=0, the leader hangs and restarts",
        broker_settings: &[],
        brokers_vote: false,
        acts: &[Setup {
            acks: Acks::None,
            idempotence: false,
            faults: &[faults::leader_restarts],
            ..SAFE
        }],
        remedy: (
            &[ACKS, IDEMPOTENCE],
            "Under acks=0 a record counts as sent once the socket has it, so nobody is told which \
             never arrived. A producer that awaits responses retries those.",
        ),
    },
    Drill {
        name: "acks-1",
        about: "With acks=1, the leader dies ahead of its followers",
        broker_settings: &[],
        brokers_vote: false,
        acts: &[Setup {
            acks: Acks::Leader,
            idempotence: false,
            faults: &[faults::leader_dies_ahead],
            ..SAFE
        }],
        remedy: (
            &[ACKS, MIN_ISR],
            "Under acks=1 the leader responds before any follower has the record, so the next \
             leader lacks it. Under acks=all the response waits for every in-sync replica.",
        ),
    },
    Drill {
        name: "retries",
        about: "With retries and no idempotence, a response is lost",
        broker_settings: &[],
        brokers_vote: false,
        acts: &[Setup { idempotence: false, faults: &[faults::response_is_lost], ..SAFE }],
        remedy: (
            &[IDEMPOTENCE],
            "The producer cannot tell a lost response from a lost request, and retries the batch. \
             An idempotent one numbers its batches, so that the broker writes each once.",
        ),
    },
    Drill {
        name: "unclean-election",
        about: "With unclean elections, a stale replica becomes the leader",
        broker_settings: &[],
        brokers_vote: false,
        acts: &[Setup {
            replication_factor: 2,
            min_isr: 1,
            allows_unclean: true,
            faults: &[faults::only_a_stale_replica_is_left],
            ..SAFE
        }],
        remedy: (
            &[CLEAN, REPLICATION_FACTOR, MIN_ISR],
            "The stale replica became the leader, and the old leader truncated its log to match. \
             Without unclean elections the partition waits for a replica that has every record, \
             and with min.insync.replicas=2 there is always more than one.",
        ),
    },
    Drill {
        name: "min-isr",
        about: "With a minimum ISR of two, the follower drops out and then the leader",
        broker_settings: &[],
        brokers_vote: false,
        acts: &[
            Setup { replication_factor: 2, faults: &[faults::both_replicas_drop_out], ..SAFE },
            Setup { faults: &[faults::follower_then_leader_drop_out], ..SAFE },
        ],
        remedy: (
            &[REPLICATION_FACTOR, MIN_ISR],
            "With a replication factor equal to min.insync.replicas, the first fault stops writes \
             until that node is back. One more replica lets any one node be down at a time.",
        ),
    },
    Drill {
        name: "safe",
        about: "With the safe settings, all of those faults",
        broker_settings: &[],
        brokers_vote: false,
        acts: &[Setup {
            faults: &[
                faults::leader_restarts,
                faults::leader_dies_ahead,
                faults::response_is_lost,
                faults::only_a_stale_replica_is_left,
                faults::follower_then_leader_drop_out,
            ],
            ..SAFE
        }],
        remedy: (
            &[REPLICATION_FACTOR, MIN_ISR, ACKS, IDEMPOTENCE, CLEAN],
            "Together these turn a fault into a pause: the producer keeps each record until two \
             replicas have it, and the broker writes it once.",
        ),
    },
    Drill {
        name: "hung-disk",
        about: "With the safe settings, one of the leader's two disks stops answering",
        broker_settings: &[("log.dirs", "node-{id}/0,node-{id}/1"), ("log.io.timeout.ms", "2000")],
        brokers_vote: false,
        acts: &[Setup { faults: &[disk_faults::leaders_disk_hangs], ..SAFE }],
        remedy: (
            &[REPLICATION_FACTOR, MIN_ISR, ACKS, IDEMPOTENCE],
            "A log directory whose write has taken log.io.timeout.ms gives up its leaderships, and \
             comes back when the write completes. The pause is that timeout, which is 2 s here and \
             10 s by default.",
        ),
    },
    Drill {
        name: "damaged-segment",
        about: "With the safe settings, acknowledged bytes change on the leader's disk",
        broker_settings: &[("log.scrub.interval.ms", "500")],
        brokers_vote: false,
        acts: &[Setup { faults: &[disk_faults::leaders_segment_is_damaged], ..SAFE }],
        remedy: (
            &[REPLICATION_FACTOR, MIN_ISR, ACKS],
            "A read or the scrub finds the damage. The replica stops leading, and rewrites the \
             damaged batches from another replica. The scrub runs every 0.5 s here, and daily by \
             default.",
        ),
    },
    Drill {
        name: "quorum-loss",
        about: "With the safe settings, two of three voters lose their disks",
        broker_settings: &[],
        brokers_vote: true,
        acts: &[Setup { faults: &[quorum_faults::two_of_three_are_lost], ..SAFE }],
        remedy: (
            &[REPLICATION_FACTOR, MIN_ISR, ACKS, IDEMPOTENCE],
            "One voter of three cannot tell whether the others have gone on without it, so it waits \
             until `penstock storage recover-quorum` makes it the only voter. The survivor was in \
             sync, so it had every acknowledged record, and the emptied nodes copied them from it.",
        ),
    },
];

impl Setup {
    pub fn settings(&self) -> Settings {
        let config =
            [(MIN_ISR.0, self.min_isr.to_string()), (CLEAN.0, self.allows_unclean.to_string())];
        Settings {
            rate: Some(1000),
            warmup_seconds: 0.0,
            partitions: 1,
            replication_factor: Some(self.replication_factor),
            topic_config: config.map(|(key, value)| (key.into(), value)).into(),
            consumers: 0,
            acks: self.acks,
            idempotence: self.idempotence,
            record_bytes: 100,
            linger_ms: 5.0,
            ..Settings::default()
        }
    }

    pub fn describe(&self) -> String {
        let Self { replication_factor, min_isr, acks, idempotence, allows_unclean, .. } = self;
        let unclean = if *allows_unclean { format!(", {}=true", CLEAN.0) } else { String::new() };
        format!(
            "replication factor {replication_factor}, {}={min_isr}, acks={acks}, {}={idempotence}{unclean}",
            MIN_ISR.0, IDEMPOTENCE.0
        )
    }
}
