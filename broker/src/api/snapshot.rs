//! Builds responses whose size grows with the cluster. A small one is built at once, and a large
//! one on a worker thread, from the view that the shard had.

use kafka_protocol::protocol::{Encodable, HeaderVersion};
use penstock_core::access::{Operation, ResourceType, Subject};

use super::{Call, Header, Step};
use crate::message::Pool;
use crate::node::Node;
use crate::view::View;

/// The most items in a response that a shard builds itself.
const MAX_ITEMS_ON_SHARD: usize = 500;
/// A response with more items waits in a queue of its own, so that it holds up no smaller one.
const MAX_ITEMS_IN_SHARED_QUEUE: usize = 5000;
/// This many bytes that are only copied cost as much as an item.
pub(super) const BYTES_PER_ITEM: usize = 1024;
/// The most jobs that a shard lets wait ahead of a response. A job outlives its connection, so a
/// client that reconnects could otherwise queue any number.
const MAX_WAITING: usize = 10_000;

/// The parts of a [`Call`] that any thread may read.
pub(super) struct Snapshot<'a> {
    pub view: &'a View,
    pub node: &'a Node,
    pub version: i16,
    listener: usize,
    /// The client, or `None` if it may do anything.
    subject: Option<Subject<'a>>,
}

impl Snapshot<'_> {
    pub fn listener_name(&self) -> &str {
        &self.node.config.listeners[self.listener].name
    }

    pub fn may_do_anything(&self) -> bool {
        self.subject.is_none()
    }

    /// Checks an operation, to filter a response. Only the shard can log and count a denial.
    pub fn may(&self, operation: Operation, resource: (ResourceType, &str)) -> bool {
        let (authorizer, acls) =
            (&self.node.config.security.authorizer, &self.view.image.access.acls);
        self.subject.is_none_or(|subject| {
            authorizer.as_ref().is_some_and(|it| it.allows(acls, subject, operation, resource))
        })
    }

    pub fn may_describe_topic(&self, name: &str) -> bool {
        self.may(Operation::Describe, (ResourceType::Topic, name))
    }

    /// The client's authorized operations on a resource, as Kafka's bit set, or as Kafka's value
    /// for "not asked".
    pub fn operations(&self, is_asked: bool, resource: (ResourceType, &str)) -> i32 {
        let allowed =
            resource.0.operations().iter().filter(|operation| self.may(**operation, resource));
        if is_asked { allowed.map(|operation| 1 << *operation as i32).sum() } else { i32::MIN }
    }
}

impl Call<'_> {
    /// Responds with what `build` returns. `items` is about how many partitions, groups, members or
    /// the like `build` goes through.
    pub(super) fn reply_with<R: Encodable + HeaderVersion>(
        &self,
        items: usize,
        build: impl FnOnce(&Snapshot) -> R + Send + 'static,
    ) -> Step {
        if items <= MAX_ITEMS_ON_SHARD {
            let (view, node) = (&self.ctx.view, &self.ctx.node);
            let (version, listener, subject) = (self.header.version, self.listener, self.subject());
            return self.reply(&build(&Snapshot { view, node, version, listener, subject }));
        }
        let pool =
            if items <= MAX_ITEMS_IN_SHARED_QUEUE { Pool::Compute } else { Pool::LargeResponses };
        self.reply_from(pool, build)
    }

    /// The client, or `None` if it may do anything.
    fn subject(&self) -> Option<Subject<'_>> {
        (!self.client.may_do_anything).then(|| self.client.subject())
    }

    /// Responds with what `build` returns on a thread of `pool`.
    pub(super) fn reply_from<R: Encodable + HeaderVersion>(
        &self,
        pool: Pool,
        build: impl FnOnce(&Snapshot) -> R + Send + 'static,
    ) -> Step {
        let (header @ Header { version, .. }, listener) = (self.header, self.listener);
        if self.ctx.jobs_waiting(pool) >= MAX_WAITING {
            return Step::Close("too many large responses are waiting to be built".into());
        }
        let (view, node) = (self.ctx.view.clone(), self.ctx.node.clone());
        let client = self.subject().map(|it| (it.principal.to_string(), it.address));
        let work = move || {
            let subject = client
                .as_ref()
                .map(|(principal, address)| Subject { principal, address: *address });
            header.encode(&build(&Snapshot {
                view: &view,
                node: &node,
                version,
                listener,
                subject,
            }))
        };
        Step::offload(pool, work, |_, frame| frame.map_or_else(Step::Close, Step::Reply))
    }
}
