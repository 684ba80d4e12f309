//! The two kinds of coordinator, behind the one interface that loading and serving need.

use penstock_coordinator::transactions::{self, TxnMarker};
use penstock_coordinator::{Coordinator, Effects, Job, Priority, Token, Unreadable};
use penstock_core::metadata::Image;
use penstock_core::{Codec, LeaderEpoch, Millis, Now};

use crate::context::Context;
use crate::message::CoordinatorRequest;
use crate::view::CoordinatorType;

pub(crate) enum StateMachine {
    Group(Box<Coordinator>),
    Transaction(Box<transactions::Coordinator>),
}

impl StateMachine {
    pub fn new(kind: CoordinatorType, epoch: LeaderEpoch, ctx: &mut Context) -> Self {
        let (config, memory) = (&ctx.node.config, &ctx.node.coordinator_memory);
        match kind {
            CoordinatorType::Group => {
                let groups = Coordinator::new(config.groups.clone(), memory, ctx.rng.u64(..));
                Self::Group(Box::new(groups.with_authorizer(config.security.authorizer.clone())))
            }
            CoordinatorType::Transaction => Self::Transaction(Box::new(
                transactions::Coordinator::new(config.transactions.clone(), memory, epoch),
            )),
        }
    }

    pub fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Unreadable> {
        match self {
            Self::Group(groups) => groups.replay(key, value),
            Self::Transaction(transactions) => transactions.replay(key, value),
        }
    }

    pub fn start(&mut self, now: Now, image: &Image) {
        match self {
            Self::Group(groups) => groups.start(now, image),
            Self::Transaction(transactions) => transactions.start(now),
        }
    }

    pub fn handle(&mut self, token: Token, request: CoordinatorRequest, ctx: &Context) {
        let (now, image) = (ctx.now, &ctx.view.image);
        match (self, request) {
            (Self::Group(groups), CoordinatorRequest::Group(id, request)) => {
                groups.handle(token, &id, request, now, image)
            }
            (Self::Transaction(transactions), CoordinatorRequest::Transaction(id, request)) => {
                transactions.handle(token, &id, request, now, image)
            }
            _ => unreachable!("a request goes to a coordinator of its type"),
        }
    }

    pub fn marker_written(&mut self, marker: &TxnMarker, ctx: &Context) {
        if let Self::Transaction(transactions) = self {
            transactions.marker_written(marker, ctx.now, &ctx.view.image);
        }
    }

    pub fn next_job(&self) -> Option<Priority> {
        if let Self::Group(groups) = self { groups.next_job() } else { None }
    }

    pub fn take_job(&mut self) -> Option<Box<Job>> {
        if let Self::Group(groups) = self { groups.take_job() } else { None }
    }

    pub fn job_returned(&mut self, job: Box<Job>, ctx: &Context) {
        if let Self::Group(groups) = self {
            groups.job_returned(job, ctx.now, &ctx.view.image);
        }
    }

    pub fn next_deadline(&self) -> Millis {
        match self {
            Self::Group(groups) => groups.next_deadline(),
            Self::Transaction(transactions) => transactions.next_deadline(),
        }
    }

    pub fn tick(&mut self, ctx: &Context) {
        match self {
            Self::Group(groups) => groups.tick(ctx.now, &ctx.view.image),
            Self::Transaction(transactions) => transactions.tick(ctx.now, &ctx.view.image),
        }
    }

    pub fn take_effects(&mut self) -> Effects {
        match self {
            Self::Group(groups) => groups.take_effects(),
            Self::Transaction(transactions) => transactions.take_effects(),
        }
    }

    pub fn codec(&self, ctx: &Context) -> Codec {
        if let Self::Group(_) = self { ctx.node.config.groups.codec } else { Codec::None }
    }
}
