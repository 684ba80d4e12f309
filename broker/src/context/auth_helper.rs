//! Checks one client's requests against the ACLs.

use std::cell::{Cell, RefCell};
use std::fmt::Display;

use penstock_core::access::{CLUSTER_NAME, Operation, ResourceType};
use penstock_core::{ApiError, ErrorCode};
use penstock_protocol::{TopicKey, bounded_name};
use penstock_security::audit::Event;

use super::{Context, RequestContext};
use crate::view::Route;

pub type Resource<'a> = (ResourceType, &'a str);
pub const CLUSTER: Resource = (ResourceType::Cluster, CLUSTER_NAME);

#[derive(Clone, Copy)]
pub(crate) struct AuthHelper<'a> {
    pub ctx: &'a Context,
    pub client: &'a RequestContext,
}

/// This turn's denied requests: how many, and the first one in words.
#[derive(Default)]
pub(crate) struct Denials(Cell<u64>, RefCell<String>);

impl Denials {
    pub fn take(&mut self) -> Option<(u64, String)> {
        (self.0.get() > 0).then(|| (self.0.take(), self.1.take()))
    }
}

impl AuthHelper<'_> {
    /// Checks an operation without logging or counting a denial, to filter a response.
    #[inline]
    pub fn may(self, operation: Operation, resource: Resource) -> bool {
        let allows = |authorizer: &penstock_core::access::Authorizer| {
            let acls = &self.ctx.view.image.access.acls;
            authorizer.allows(acls, self.client.subject(), operation, resource)
        };
        self.client.may_do_anything
            || self.ctx.node.config.security.authorizer.as_ref().is_some_and(allows)
    }

    pub fn may_describe_topic(self, name: &str) -> bool {
        self.may(Operation::Describe, (ResourceType::Topic, name))
    }

    pub fn may_write_some_topic(self) -> bool {
        let (acls, subject) = (&self.ctx.view.image.access.acls, self.client.subject());
        let authorizer = self.ctx.node.config.security.authorizer.as_ref();
        authorizer
            .is_none_or(|it| it.allows_some(acls, subject, Operation::Write, ResourceType::Topic))
    }

    #[inline]
    pub fn require(self, operation: Operation, resource: Resource) -> Result<(), ApiError> {
        if self.may(operation, resource) { Ok(()) } else { Err(self.deny(operation, resource)) }
    }

    /// Requires a principal that `super.users` lists. A node without an authorizer has none.
    pub fn require_super_user(self, action: &str) -> Result<(), ApiError> {
        let hint = match self.ctx.node.config.security.authorizer {
            Some(_) if self.client.may_do_anything => return Ok(()),
            Some(_) => "",
            None => ", and there is none without authorizer.class.name",
        };
        let principal = bounded_name(&self.client.principal);
        let cause = format!("{principal:?} may not {action}: that takes a super user{hint}");
        self.count_denial(&cause, &action, CLUSTER);
        Err(ErrorCode::ClusterAuthorizationFailed.because(cause))
    }

    fn count_denial(self, cause: &str, action: &dyn Display, (kind, name): Resource) {
        let RequestContext { principal, address, .. } = self.client;
        self.ctx.node.audit(|| {
            Event::denial(principal, *address, action.to_string(), format!("{kind:?}:{name}"))
        });
        let Denials(count, first) = &self.ctx.denials;
        if count.replace(count.get() + 1) == 0 {
            first.replace(format!("{cause}, from {}", self.client.address));
        }
    }

    #[cold]
    fn deny(self, operation: Operation, (kind, name): Resource) -> ApiError {
        let (principal, name) = (bounded_name(&self.client.principal), bounded_name(name));
        let cause = format!("{principal:?} lacks {operation:?} on {kind:?} {name:?}");
        self.count_denial(&cause, &format_args!("{operation:?}"), (kind, name));
        match kind {
            ResourceType::Topic => ErrorCode::TopicAuthorizationFailed,
            ResourceType::Group => ErrorCode::GroupAuthorizationFailed,
            ResourceType::TransactionalId => ErrorCode::TransactionalIdAuthorizationFailed,
            _ => ErrorCode::ClusterAuthorizationFailed,
        }
        .because(cause)
    }

    /// An unknown topic name is denied as a known one would be. An unknown id passes, and fails in
    /// the look-up.
    #[inline]
    pub fn require_topic(self, operation: Operation, key: &TopicKey) -> Result<(), ApiError> {
        let require = |name| self.require(operation, (ResourceType::Topic, name));
        match key {
            _ if self.client.may_do_anything => Ok(()),
            TopicKey::Name(name) => require(name),
            TopicKey::Id(id) => {
                match self.ctx.view.image.topics.get(id).map(|topic| require(&topic.name)) {
                    // The cause would give the topic's name away.
                    Some(Err(error)) => Err(error
                        .code
                        .because(format!("the user lacks {operation:?} on this topic"))),
                    _ => Ok(()),
                }
            }
        }
    }

    pub fn route(self, operation: Operation, topic: &str, index: i32) -> Result<Route, ErrorCode> {
        self.require(operation, (ResourceType::Topic, topic)).map_err(|error| error.code)?;
        self.ctx.view.route(topic, index)
    }

    /// The client's authorized operations on a resource, as Kafka's bit set, or as Kafka's value
    /// for "not asked".
    pub fn operations(self, is_asked: bool, resource: Resource) -> i32 {
        let allowed =
            resource.0.operations().iter().filter(|operation| self.may(**operation, resource));
        if is_asked { allowed.map(|operation| 1 << *operation as i32).sum() } else { i32::MIN }
    }
}
