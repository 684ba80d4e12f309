//! A consumer on the classic protocol. An eager consumer revokes all partitions before it joins. A
//! cooperative consumer keeps them, and the leader withholds partitions that are not yet revoked.

use std::collections::BTreeSet;

use bytes::Bytes;
use penstock_core::ErrorCode;

use super::seeded::Client;
use super::*;
use crate::{Join, Joined, MemberIdentity, Reply, Request, Response};

/// The partitions that a member could read, and those that it owns.
type Metadata = (Partitions, Partitions);

pub(super) struct ClassicClient<const COOPERATES: bool> {
    identity: MemberIdentity,
    next: Next,
    readable: Partitions,
    owned: Partitions,
    /// The partitions that the member owned when it last joined.
    claimed: Partitions,
    /// Whether a static member must join once more, since returning to a stable group reassigns
    /// nothing.
    is_fresh: bool,
}

enum Next {
    Join,
    Sync(Vec<(String, Bytes)>),
    Heartbeat,
}

fn encode(value: &impl serde::Serialize) -> Bytes {
    postcard::to_stdvec(value).unwrap().into()
}

fn assign(joined: &Joined) -> Vec<(String, Bytes)> {
    let members: Vec<Metadata> =
        joined.members.iter().map(|one| postcard::from_bytes(&one.2).unwrap()).collect();
    let mut shares = vec![Partitions::new(); members.len()];
    for id in members.iter().flat_map(|one| &one.0).collect::<BTreeSet<_>>() {
        let readers = (0..members.len()).filter(|at| members[*at].0.contains(id));
        let taker = readers.clone().nth(id.index as usize % readers.count()).unwrap();
        if (0..members.len()).all(|at| at == taker || !members[at].1.contains(id)) {
            shares[taker].insert(*id);
        }
    }
    joined
        .members
        .iter()
        .zip(&shares)
        .map(|(member, share)| (member.0.clone(), encode(share)))
        .collect()
}

impl<const COOPERATES: bool> Client for ClassicClient<COOPERATES> {
    fn start(instance: Option<String>, _: &mut fastrand::Rng) -> Self {
        let (readable, owned, is_fresh) =
            (Partitions::new(), Partitions::new(), instance.is_some());
        Self {
            identity: MemberIdentity { instance, ..MemberIdentity::default() },
            next: Next::Join,
            readable,
            claimed: Partitions::new(),
            owned,
            is_fresh,
        }
    }

    fn request(&mut self, topics: &BTreeSet<String>, image: &Image) -> Request {
        let (identity, readable) =
            (self.identity.clone(), partitions_of(image, |name| topics.contains(name)));
        match std::mem::replace(&mut self.next, Next::Join) {
            Next::Sync(assignments) => {
                Request::Sync { identity, protocol_type: None, protocol: None, assignments }
            }
            Next::Heartbeat if readable == self.readable && !std::mem::take(&mut self.is_fresh) => {
                self.next = Next::Heartbeat;
                Request::Heartbeat(identity)
            }
            _ => {
                self.readable = readable;
                self.owned.retain(|_| COOPERATES);
                self.claimed.clone_from(&self.owned);
                // Like Java's sticky assignors, send the generation that the owned partitions are
                // from.
                let metadata = encode(&(&self.readable, &self.owned, identity.generation));
                Request::Join(Box::new(Join {
                    identity,
                    session_timeout_ms: SESSION_MS,
                    rebalance_timeout_ms: REBALANCE_MS,
                    protocol_type: "test".into(),
                    protocols: vec![("by-index".into(), metadata)],
                    requires_known_member_id: true,
                    can_skip_assignment: COOPERATES,
                    ..Join::default()
                }))
            }
        }
    }

    fn on_reply(&mut self, reply: Reply, _: &mut fastrand::Rng) -> bool {
        match reply.map_err(|error| error.code) {
            Ok(Response::Done) => return true,
            Ok(Response::MemberIdRequired(id)) => self.identity.member = id,
            Ok(Response::Joined(joined)) => {
                self.next =
                    Next::Sync(if joined.skip_assignment { Vec::new() } else { assign(&joined) });
                (self.identity.member, self.identity.generation) =
                    (joined.member, joined.generation);
            }
            Ok(Response::Synced { assignment, .. }) => {
                self.owned = postcard::from_bytes(&assignment).unwrap();
                self.next =
                    if self.claimed.is_subset(&self.owned) { Next::Heartbeat } else { Next::Join };
                return true;
            }
            Err(ErrorCode::RebalanceInProgress) => self.next = Next::Join,
            Err(ErrorCode::IllegalGeneration) => self.lose_all(),
            // A fenced process would exit, and be started again.
            Err(ErrorCode::UnknownMemberId | ErrorCode::FencedInstanceId) => {
                self.lose_all();
                (self.identity.member, self.is_fresh) =
                    (String::new(), self.identity.instance.is_some());
            }
            Err(ErrorCode::NotCoordinator | ErrorCode::RequestTimedOut) => {}
            other => panic!("a client does not expect {other:?}"),
        }
        false
    }

    fn leave_request(&self) -> Request {
        Request::Leave(vec![(self.identity.clone(), None)])
    }

    fn owned(&self) -> &Partitions {
        &self.owned
    }

    fn lose_all(&mut self) {
        (self.owned, self.next) = (Partitions::new(), Next::Join);
    }
}
