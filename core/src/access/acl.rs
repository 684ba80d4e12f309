//! Kafka's ACLs, and an index of them by the resources that they cover.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

/// Matches every name of a resource type, every user, or every host.
pub const WILDCARD: &str = "*";
/// The name of the only cluster resource.
pub const CLUSTER_NAME: &str = "kafka-cluster";

/// Defines an enum that is numbered as in Kafka's requests. Postcard stores variants by position,
/// so add new ones last.
macro_rules! coded {
    ($kind:ident { $($name:ident = $code:literal),* $(,)? }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $kind { $($name = $code),* }

        impl $kind {
            pub const ALL: &[Self] = &[$(Self::$name),*];

            pub fn from_code(code: i8) -> Option<Self> {
                Self::ALL.iter().copied().find(|one| *one as i8 == code)
            }
        }
    };
}

coded!(ResourceType {
    Topic = 2,
    Group = 3,
    Cluster = 4,
    TransactionalId = 5,
    DelegationToken = 6,
    User = 7,
});
coded!(PatternType { Literal = 3, Prefixed = 4 });
coded!(Permission { Deny = 2, Allow = 3 });
coded!(Operation {
    All = 2,
    Read = 3,
    Write = 4,
    Create = 5,
    Delete = 6,
    Alter = 7,
    Describe = 8,
    ClusterAction = 9,
    DescribeConfigs = 10,
    AlterConfigs = 11,
    IdempotentWrite = 12,
    CreateTokens = 13,
    DescribeTokens = 14,
    TwoPhaseCommit = 15,
});

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Acl {
    pub pattern: Pattern,
    pub rule: Rule,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pattern {
    pub resource: ResourceType,
    pub kind: PatternType,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rule {
    /// The principal with its type, as in `User:alice`.
    pub principal: String,
    pub host: String,
    pub operation: Operation,
    pub permission: Permission,
}

/// A filter of ACLs, in which a field that is `None` matches anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AclFilter {
    pub resource: Option<ResourceType>,
    pub kind: Option<PatternType>,
    pub name: Option<String>,
    /// Whether to match every pattern that covers `name`, and not only those of that exact name.
    pub is_covering: bool,
    pub principal: Option<String>,
    pub host: Option<String>,
    pub operation: Option<Operation>,
    pub permission: Option<Permission>,
}

/// One pattern's rules, by principal. Never empty.
pub(super) type Rules = OrdMap<String, BTreeSet<Rule>>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Acls(BTreeMap<(ResourceType, PatternType), OrdMap<String, Rules>>);

impl ResourceType {
    /// The operations that apply to this resource type.
    pub fn operations(self) -> &'static [Operation] {
        use Operation::*;
        match self {
            Self::Topic => {
                &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs]
            }
            Self::Group => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            Self::Cluster => &[
                Create,
                Alter,
                Describe,
                ClusterAction,
                DescribeConfigs,
                AlterConfigs,
                IdempotentWrite,
            ],
            Self::TransactionalId => &[Write, Describe],
            Self::DelegationToken => &[Describe],
            Self::User => &[CreateTokens, DescribeTokens],
        }
    }
}

impl Acl {
    /// Validates the ACL. The error is a clause that says why the ACL is invalid.
    pub fn check(&self) -> Result<(), &'static str> {
        let Self { pattern, rule } = self;
        let texts = [&pattern.name, &rule.principal, &rule.host];
        Err(if pattern.name.is_empty() {
            "its resource has no name"
        } else if pattern.resource == ResourceType::Cluster && pattern.name != CLUSTER_NAME {
            "the only name of the cluster resource is kafka-cluster"
        } else if !rule.principal.contains(':') {
            "its principal has no type; write it as User:NAME"
        } else if texts.iter().any(|text| text.len() > i16::MAX as usize) {
            "a name in it is over 32767 bytes long"
        } else {
            return Ok(());
        })
    }
}

impl fmt::Display for Acl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Rule { principal, host, operation, permission } = &self.rule;
        let Pattern { resource, kind, name } = &self.pattern;
        write!(
            f,
            "{permission:?} {principal:?} from {host:?} {operation:?} on {kind:?} {resource:?} {name:?}"
        )
    }
}

fn matches_filter<T: PartialEq>(wanted: &Option<T>, found: &T) -> bool {
    wanted.as_ref().is_none_or(|wanted| wanted == found)
}

impl AclFilter {
    fn matches_name(&self, kind: PatternType, name: &String) -> bool {
        match (self.name.as_ref().filter(|_| self.is_covering), kind) {
            (Some(asked), PatternType::Literal) => name == asked || name == WILDCARD,
            (Some(asked), PatternType::Prefixed) => asked.starts_with(name),
            (None, _) => matches_filter(&self.name, name),
        }
    }

    fn matches_rule(&self, rule: &Rule) -> bool {
        matches_filter(&self.principal, &rule.principal)
            && matches_filter(&self.host, &rule.host)
            && matches_filter(&self.operation, &rule.operation)
            && matches_filter(&self.permission, &rule.permission)
    }
}

impl Acls {
    pub(super) fn add(&mut self, Acl { pattern, rule }: Acl) {
        let names = self.0.entry((pattern.resource, pattern.kind)).or_default();
        let rules = names.entry(pattern.name).or_default();
        rules.entry(rule.principal.clone()).or_default().insert(rule);
    }

    pub(super) fn remove(&mut self, Acl { pattern, rule }: &Acl) {
        let Some(names) = self.0.get_mut(&(pattern.resource, pattern.kind)) else { return };
        let Some(rules) = names.get_mut(&pattern.name) else { return };
        if rules.get_mut(&rule.principal).is_some_and(|own| own.remove(rule) && own.is_empty()) {
            rules.remove(&rule.principal);
        }
        if rules.is_empty() {
            names.remove(&pattern.name);
        }
        self.0.retain(|_, names| !names.is_empty());
    }

    /// The ACLs that match `filter`, grouped by pattern.
    pub fn matching(&self, filter: &AclFilter) -> Vec<Acl> {
        let mut found = Vec::new();
        let is_wanted = |key: &(_, _)| {
            matches_filter(&filter.resource, &key.0) && matches_filter(&filter.kind, &key.1)
        };
        for (&(resource, kind), names) in self.0.iter().filter(|(key, _)| is_wanted(key)) {
            for (name, rules) in names.iter().filter(|(name, _)| filter.matches_name(kind, name)) {
                let rules = rules.values().flatten().filter(|rule| filter.matches_rule(rule));
                let pattern = || Pattern { resource, kind, name: name.clone() };
                found.extend(rules.map(|rule| Acl { pattern: pattern(), rule: rule.clone() }));
            }
        }
        found
    }

    /// The patterns of a resource type, each with whether it is a prefix.
    pub(super) fn patterns(
        &self,
        resource: ResourceType,
    ) -> impl Iterator<Item = (&str, bool, &Rules)> {
        let kinds = self.0.iter().filter(move |(key, _)| key.0 == resource);
        kinds.flat_map(|(key, names)| {
            names.iter().map(|(name, rules)| (&**name, key.1 == PatternType::Prefixed, rules))
        })
    }

    /// The rules of every pattern that covers a resource.
    pub(super) fn covering<'a>(
        &'a self,
        resource: ResourceType,
        name: &'a str,
    ) -> impl Iterator<Item = &'a Rules> {
        let literals = self.0.get(&(resource, PatternType::Literal));
        let literals = [name, WILDCARD].into_iter().filter_map(move |name| literals?.get(name));
        let (prefixes, mut rest) = (self.0.get(&(resource, PatternType::Prefixed)), name);
        // Any shorter prefix of the name also prefixes the pattern that sorts just before the name.
        let prefixes = std::iter::from_fn(move || {
            loop {
                let (nearest, rules) = prefixes?.get_prev(rest)?;
                let shared = nearest.bytes().zip(rest.bytes()).take_while(|(a, b)| a == b).count();
                let is_prefix = shared == nearest.len();
                rest = &rest[..rest.floor_char_boundary(shared.checked_sub(is_prefix.into())?)];
                if is_prefix {
                    return Some(rules);
                }
            }
        });
        literals.chain(prefixes)
    }
}
