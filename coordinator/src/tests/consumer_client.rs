//! A consumer on the consumer protocol, which may take several heartbeats to revoke a partition.

use std::collections::BTreeSet;

use penstock_core::ErrorCode;

use super::seeded::Client;
use super::*;
use crate::{ConsumerGroupHeartbeat, MemberIdentity, Reply, Request, Response};

pub(super) struct ConsumerClient {
    identity: MemberIdentity,
    assignor: Option<String>,
    uses_regex: bool,
    owned: Partitions,
    assigned: Partitions,
    /// The subscription and owned partitions that the coordinator has acknowledged, and are not
    /// resent.
    told: Option<(BTreeSet<String>, Partitions)>,
    telling: Option<(BTreeSet<String>, Partitions)>,
    /// Whether the member lost its partitions while a request was in flight, making the response
    /// stale.
    has_started_over: bool,
}

impl Client for ConsumerClient {
    fn start(instance: Option<String>, rng: &mut fastrand::Rng) -> Self {
        let identity = MemberIdentity { member: rng.u64(..).to_string(), instance, generation: 0 };
        let (owned, assigned, told, telling) = Default::default();
        Self {
            identity,
            assignor: rng.bool().then(|| "range".into()),
            uses_regex: rng.bool(),
            owned,
            assigned,
            told,
            telling,
            has_started_over: false,
        }
    }

    fn request(&mut self, topics: &BTreeSet<String>, _: &Image) -> Request {
        let told = self.told.take();
        (self.telling, self.has_started_over) = (Some((topics.clone(), self.owned.clone())), false);
        let news = Some(topics.clone())
            .filter(|topics| told.as_ref().is_none_or(|told| told.0 != *topics));
        Request::ConsumerHeartbeat(Box::new(ConsumerGroupHeartbeat {
            identity: self.identity.clone(),
            rebalance_timeout_ms: told.is_none().then_some(REBALANCE_MS),
            regex: news
                .clone()
                .filter(|_| self.uses_regex)
                .map(|topics| Vec::from_iter(topics).join("|")),
            topics: news.filter(|_| !self.uses_regex),
            assignor: self.assignor.clone(),
            owned: Some(self.owned.clone())
                .filter(|owned| told.is_none_or(|told| told.1 != *owned)),
            ..ConsumerGroupHeartbeat::default()
        }))
    }

    fn on_reply(&mut self, reply: Reply, rng: &mut fastrand::Rng) -> bool {
        match reply.map_err(|error| error.code) {
            _ if self.has_started_over => {}
            Ok(Response::ConsumerGroupHeartbeat { epoch, assignment, .. }) => {
                (self.identity.generation, self.told) = (epoch, self.telling.take());
                self.assigned = assignment.as_deref().unwrap_or(&self.assigned).clone();
                let was_clear = self.owned.is_subset(&self.assigned);
                if was_clear || rng.bool() {
                    self.owned = self.assigned.clone();
                }
                return was_clear;
            }
            Err(
                ErrorCode::UnknownMemberId
                | ErrorCode::FencedMemberEpoch
                | ErrorCode::FencedInstanceId,
            ) => self.lose_all(),
            Err(
                ErrorCode::NotCoordinator
                | ErrorCode::RequestTimedOut
                | ErrorCode::UnreleasedInstanceId,
            ) => {}
            other => panic!("a client does not expect {other:?}"),
        }
        false
    }

    fn leave_request(&self) -> Request {
        let identity = MemberIdentity {
            generation: if self.identity.instance.is_some() { -2 } else { -1 },
            ..self.identity.clone()
        };
        Request::ConsumerHeartbeat(Box::new(ConsumerGroupHeartbeat {
            identity,
            ..ConsumerGroupHeartbeat::default()
        }))
    }

    fn owned(&self) -> &Partitions {
        &self.owned
    }

    fn lose_all(&mut self) {
        (self.owned, self.assigned, self.told, self.identity.generation) = Default::default();
        self.has_started_over = true;
    }
}
