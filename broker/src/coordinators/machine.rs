//! The two kinds of coordinator, behind the one interface that loading and serving need.

use penstock_coordinator::transactions::{self, TxnMarker};
use penstock_coordinator::{Coordinator, Effects, Token, Unreadable};
use penstock_core::protocol::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use penstock_core::{ApiError, Codec, ErrorCode, LeaderEpoch, Millis};

use super::{Question, partition_of};
use crate::shard::Env;
use crate::view::{Route, View};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Groups,
    Transactions,
}

pub(crate) enum Machine {
    Groups(Box<Coordinator>),
    Transactions(Box<transactions::Coordinator>),
}

impl Kind {
    pub const ALL: [Self; 2] = [Self::Groups, Self::Transactions];

    pub fn topic(self) -> &'static str {
        [OFFSETS_TOPIC, TRANSACTIONS_TOPIC][self as usize]
    }

    pub fn stored_in(topic: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.topic() == topic)
    }

    /// The partition that a group or a transactional id is kept in, if its topic exists.
    pub fn partition(self, name: &str, view: &View) -> Option<penstock_core::PartitionId> {
        let topic = &view.named(self.topic()).ok()?.topic;
        Some(penstock_core::PartitionId {
            topic: topic.id,
            index: partition_of(name, topic.partitions.len()),
        })
    }

    pub fn route(self, name: &str, view: &View) -> Result<Route, ApiError> {
        let route =
            self.partition(name, view).and_then(|id| view.route(self.topic(), id.index).ok());
        route.ok_or_else(elsewhere)
    }

    /// To each of its partitions that this node leads.
    pub fn routes_here(self, env: &Env) -> impl Iterator<Item = Route> {
        env.view.named(self.topic()).into_iter().flat_map(|topic| {
            let led = topic.topic.iter().filter(|(_, state)| state.leader == Some(env.me()));
            led.filter_map(|(id, _)| topic.route(id.index).ok())
        })
    }
}

pub(super) fn elsewhere() -> ApiError {
    ErrorCode::NotCoordinator.because("another broker is the coordinator")
}

impl Machine {
    pub fn new(kind: Kind, epoch: LeaderEpoch, env: &mut Env) -> Self {
        let config = &env.node.config;
        match kind {
            Kind::Groups => {
                let groups = Coordinator::new(config.groups.clone(), env.rng.u64(..));
                Self::Groups(Box::new(groups.with_authorizer(config.security.authorizer.clone())))
            }
            Kind::Transactions => Self::Transactions(Box::new(transactions::Coordinator::new(
                config.transactions.clone(),
                epoch,
            ))),
        }
    }

    pub fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Unreadable> {
        match self {
            Self::Groups(groups) => groups.replay(key, value),
            Self::Transactions(transactions) => transactions.replay(key, value),
        }
    }

    pub fn start(&mut self, env: &Env) {
        match self {
            Self::Groups(groups) => groups.start(env.now, &env.view.image),
            Self::Transactions(transactions) => transactions.start(env.now),
        }
    }

    pub fn handle(&mut self, token: Token, question: Question, env: &Env) {
        let (now, image) = (env.now, &env.view.image);
        match (self, question) {
            (Self::Groups(groups), Question::Group(id, request)) => {
                groups.handle(token, &id, request, now, image)
            }
            (Self::Transactions(transactions), Question::Transaction(id, request)) => {
                transactions.handle(token, &id, request, now, image)
            }
            _ => unreachable!("a question goes to a seat of its kind"),
        }
    }

    pub fn delivered(&mut self, delivery: &TxnMarker, env: &Env) {
        if let Self::Transactions(transactions) = self {
            transactions.delivered(delivery, env.now, &env.view.image);
        }
    }

    pub fn next_deadline(&self) -> Millis {
        match self {
            Self::Groups(groups) => groups.next_deadline(),
            Self::Transactions(transactions) => transactions.next_deadline(),
        }
    }

    pub fn tick(&mut self, env: &Env) {
        match self {
            Self::Groups(groups) => groups.tick(env.now, &env.view.image),
            Self::Transactions(transactions) => transactions.tick(env.now),
        }
    }

    pub fn take_effects(&mut self) -> Effects {
        match self {
            Self::Groups(groups) => groups.take_effects(),
            Self::Transactions(transactions) => transactions.take_effects(),
        }
    }

    pub fn codec(&self, env: &Env) -> Codec {
        if let Self::Groups(_) = self { env.node.config.groups.codec } else { Codec::None }
    }
}
