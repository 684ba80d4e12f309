//! Who is looking at the console, and what they may see.

use std::net::IpAddr;
use std::sync::Arc;

use hyper::StatusCode;
use penstock_core::access::{Authorizer, Operation, ResourceType, Subject};
use penstock_core::metadata::Image;
use penstock_security::audit::{AuditLog, Event};

use crate::http::HttpError;

/// The viewer of one request. On `http.listener` there is no user, and everything may be seen.
#[derive(Default)]
pub(crate) struct Viewer(pub Option<User>);

pub(crate) struct User {
    pub principal: String,
    pub address: IpAddr,
    /// Whether the user has a session, rather than a client certificate.
    pub has_session: bool,
    /// The authorizer, if there is one, and the metadata that holds the ACLs.
    pub acls: Option<(Authorizer, Arc<Image>)>,
    pub audit_log: Option<Arc<AuditLog>>,
}

impl Viewer {
    pub fn may(&self, operation: Operation, resource: (ResourceType, &str)) -> bool {
        let Some(User { principal, address, acls: Some((authorizer, image)), .. }) = &self.0 else {
            return true;
        };
        authorizer.allows(
            &image.access.acls,
            Subject { principal, address: *address },
            operation,
            resource,
        )
    }

    pub fn may_describe_topic(&self, name: &str) -> bool {
        self.may(Operation::Describe, (ResourceType::Topic, name))
    }

    pub fn may_describe_group(&self, name: &str) -> bool {
        self.may(Operation::Describe, (ResourceType::Group, name))
    }

    /// Like [`may`](Self::may), and records a denial in the audit log.
    pub fn require(
        &self,
        operation: Operation,
        resource: (ResourceType, &str),
    ) -> Result<(), HttpError> {
        if self.may(operation, resource) {
            return Ok(());
        }
        let (action, kind, name) =
            (format!("{operation:?}"), format!("{:?}", resource.0), resource.1);
        let why = format!("no ACL allows you {action} on the {} {name}", kind.to_lowercase());
        if let Some(User { principal, address, audit_log: Some(log), .. }) = &self.0 {
            log.record(Event::denial(principal, *address, action, format!("{kind}:{name}")));
        }
        Err(HttpError(StatusCode::FORBIDDEN, why))
    }
}
