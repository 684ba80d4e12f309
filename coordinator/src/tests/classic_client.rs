//! A consumer on the classic protocol. An eager consumer revokes all partitions before it joins. A
//! cooperative consumer keeps them, and the leader withholds partitions that are not yet revoked.

use std::collections::BTreeSet;

use bytes::{BufMut, Bytes};
use penstock_core::ErrorCode;

use super::seeded::Client;
use super::*;
use crate::consumer::embedded::*;
use crate::{Join, Joined, MemberIdentity, Reply, Request, Response};

pub(super) struct ClassicClient<const COOPERATES: bool> {
    identity: MemberIdentity,
    next: Next,
    /// The metadata as of the member's last request.
    image: Image,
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
    Sync(Joined),
    Heartbeat,
}

/// Version 1 of a subscription.
pub(super) fn subscription(
    topics: &BTreeSet<String>,
    user_data: &[u8],
    owned: &Partitions,
    image: &Image,
) -> Bytes {
    let mut out = vec![0, 1];
    out.put_i32(topics.len() as i32);
    for name in topics {
        out.put_u16(name.len() as u16);
        out.put_slice(name.as_bytes());
    }
    out.put_i32(user_data.len() as i32);
    out.put_slice(user_data);
    put_partitions(&mut out, owned, image);
    out.into()
}

fn assign(joined: &Joined, image: &Image) -> Vec<(String, Bytes)> {
    let members =
        joined.members.iter().map(|one| ClassicSubscription::decode(&one.2, image).unwrap());
    let members = Vec::from_iter(members);
    let mut shares = vec![Partitions::new(); members.len()];
    for id in partitions_of(image, |_| true) {
        let name = &*image.topics[&id.topic].name;
        let readers =
            Vec::from_iter((0..members.len()).filter(|at| members[*at].topics.contains(name)));
        let Some(&taker) = readers.get(id.index as usize % readers.len().max(1)) else { continue };
        if (0..members.len()).all(|at| at == taker || !members[at].owned.contains(&id)) {
            shares[taker].insert(id);
        }
    }
    let encoded = |(member, share): (&(String, _, Bytes), _)| {
        (member.0.clone(), ClassicAssignment::encode(share, &member.2, image))
    };
    joined.members.iter().zip(&shares).map(encoded).collect()
}

impl<const COOPERATES: bool> Client for ClassicClient<COOPERATES> {
    fn start(instance: Option<String>, _: &mut fastrand::Rng) -> Self {
        let (readable, owned, is_fresh) =
            (Partitions::new(), Partitions::new(), instance.is_some());
        Self {
            identity: MemberIdentity { instance, ..MemberIdentity::default() },
            next: Next::Join,
            image: Image::default(),
            readable,
            claimed: Partitions::new(),
            owned,
            is_fresh,
        }
    }

    fn request(&mut self, topics: &BTreeSet<String>, image: &Image) -> Request {
        let (identity, readable) =
            (self.identity.clone(), partitions_of(image, |name| topics.contains(name)));
        self.image = image.clone();
        match std::mem::replace(&mut self.next, Next::Join) {
            Next::Sync(joined) => {
                let assignments =
                    if joined.skip_assignment { Vec::new() } else { assign(&joined, image) };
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
                let user_data = postcard::to_stdvec(&(self.readable.len(), identity.generation));
                let metadata = subscription(topics, &user_data.unwrap(), &self.owned, image);
                Request::Join(Box::new(Join {
                    identity,
                    session_timeout_ms: SESSION_MS,
                    rebalance_timeout_ms: REBALANCE_MS,
                    protocol_type: PROTOCOL_TYPE.into(),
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
                (self.identity.member, self.identity.generation) =
                    (joined.member.clone(), joined.generation);
                self.next = Next::Sync(joined);
            }
            Ok(Response::Synced { assignment, .. }) => {
                self.owned =
                    ClassicAssignment::decode(&assignment, &self.image).unwrap().partitions;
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
