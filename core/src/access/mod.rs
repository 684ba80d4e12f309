//! Credentials, ACLs and quotas, all of which the metadata log stores.

mod acl;
mod authorizer;
mod quota;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

pub use acl::{
    Acl, AclFilter, Acls, CLUSTER_NAME, Operation, Pattern, PatternType, Permission, ResourceType,
    Rule, WILDCARD,
};
pub use authorizer::{ANONYMOUS, Authorizer, EVERYONE, Subject};
pub use quota::{Entity, EntityType, QuotaType, Quotas};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Access {
    /// SCRAM credentials, by user name and mechanism.
    pub credentials: OrdMap<(String, Scram), Arc<Credential>>,
    pub acls: Acls,
    pub quotas: Quotas,
}

/// A change to credentials, ACLs or quotas. Postcard stores variants by position: new ones go last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// Sets a user's credential, or removes it if `None`.
    Credential(String, Scram, Option<Arc<Credential>>),
    AddAcl(Acl),
    RemoveAcl(Acl),
    /// Sets a quota, or removes it if `None`.
    Quota(Entity, QuotaType, Option<u64>),
}

/// A SCRAM mechanism, numbered as in Kafka's requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Scram {
    Sha256 = 1,
    Sha512 = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Plain,
    Scram(Scram),
    OAuthBearer,
}

/// What a SCRAM server stores (RFC 5802), which can verify a password without revealing it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    pub salt: Vec<u8>,
    pub iterations: u32,
    pub stored_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

impl Access {
    pub fn apply(&mut self, change: &Change) {
        match change.clone() {
            Change::Credential(user, scram, Some(credential)) => {
                self.credentials.insert((user, scram), credential);
            }
            Change::Credential(user, scram, None) => drop(self.credentials.remove(&(user, scram))),
            Change::AddAcl(acl) => self.acls.add(acl),
            Change::RemoveAcl(acl) => self.acls.remove(&acl),
            Change::Quota(entity, rate, limit) => self.quotas.set(entity, rate, limit),
        }
    }

    pub fn credential(&self, user: &str, scram: Scram) -> Option<&Arc<Credential>> {
        self.credentials.get(&(user.into(), scram))
    }
}

impl Scram {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];
    pub const ITERATIONS: std::ops::RangeInclusive<u32> = 4096..=16_384;
    /// The limit on a user name or a salt, so that authentication fits in small frames.
    pub const MAX_TEXT_BYTES: usize = 1024;

    pub fn from_code(code: i8) -> Option<Self> {
        Self::ALL.into_iter().find(|scram| *scram as i8 == code)
    }

    pub fn name(self) -> &'static str {
        Mechanism::Scram(self).name()
    }
}

impl Mechanism {
    pub const ALL: [Self; 4] =
        [Self::Plain, Self::Scram(Scram::Sha256), Self::Scram(Scram::Sha512), Self::OAuthBearer];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|mechanism| mechanism.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::Scram(Scram::Sha256) => "SCRAM-SHA-256",
            Self::Scram(Scram::Sha512) => "SCRAM-SHA-512",
            Self::OAuthBearer => "OAUTHBEARER",
        }
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credential").field("iterations", &self.iterations).finish_non_exhaustive()
    }
}

/// The text holds no secret, so it is safe to log.
impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Credential(user, scram, credential) => {
                let verb = if credential.is_some() { "setting" } else { "removing" };
                write!(f, "{verb} the {} credential of {user:?}", scram.name())
            }
            Self::AddAcl(acl) => write!(f, "adding the ACL: {acl}"),
            Self::RemoveAcl(acl) => write!(f, "removing the ACL: {acl}"),
            Self::Quota(entity, rate, Some(limit)) => {
                write!(f, "setting {} of {entity} to {}", rate.name(), rate.value(*limit))
            }
            Self::Quota(entity, rate, None) => write!(f, "removing {} of {entity}", rate.name()),
        }
    }
}
