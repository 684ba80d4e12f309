//! The flags of `penstock acl`, and the ACLs that they define or select.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, anyhow, ensure};
use clap::builder::NonEmptyStringValueParser as Filled;
use penstock_core::access::Operation::{self, All, Create, Describe, Read, Write};
use penstock_core::access::{
    Acl, CLUSTER_NAME, EVERYONE, Pattern, PatternType, Permission, ResourceType, Rule, WILDCARD,
};

use crate::output::word;

#[derive(clap::Args)]
pub struct AclFlags {
    /// A user's name, or * for everyone
    #[arg(long, value_name = "NAME", value_parser = parse_user)]
    user: Vec<String>,
    /// A principal with its type, such as User:alice
    #[arg(long, value_name = "TYPE:NAME", value_parser = parse_principal)]
    principal: Vec<String>,
    /// Deny ACLs, which take precedence over allow ACLs
    #[arg(long)]
    deny: bool,
    /// The client's IP address, or * for any
    #[arg(long, value_name = "ADDRESS", value_parser = parse_host)]
    host: Vec<String>,
    /// all, read, write, create, delete, alter, describe, describe-configs, alter-configs,
    /// cluster-action or idempotent-write, separated by commas
    #[arg(long, value_delimiter = ',', value_parser = parse_operation)]
    #[arg(conflicts_with_all = ["producer", "consumer"])]
    operation: Vec<Operation>,
    /// Write, describe and create on --topic; write and describe on any --transactional-id
    #[arg(long, requires = "topic", conflicts_with = "cluster")]
    producer: bool,
    /// Read and describe on --topic, and read on --group
    #[arg(long, requires_all = ["topic", "group"], conflicts_with = "cluster")]
    consumer: bool,
    /// A topic, or * for all
    #[arg(long, value_name = "NAME", value_parser = Filled::new())]
    topic: Vec<String>,
    /// A consumer group, or * for all
    #[arg(long, value_name = "NAME", value_parser = Filled::new())]
    group: Vec<String>,
    /// A transactional id, or * for all
    #[arg(long, value_name = "ID", value_parser = Filled::new())]
    transactional_id: Vec<String>,
    /// The cluster itself
    #[arg(long)]
    cluster: bool,
    /// Treat the names of topics, groups and transactional ids as prefixes
    #[arg(long)]
    prefix: bool,
}

/// Parses an operation. Kafka's spellings, such as `DescribeConfigs`, are accepted too.
fn parse_operation(text: &str) -> Result<Operation, &'static str> {
    let bare = text.trim().replace(['-', '_'], "");
    let found = Operation::ALL.iter().find(|it| format!("{it:?}").eq_ignore_ascii_case(&bare));
    found.copied().ok_or("there is no such operation; --help lists them")
}

fn parse_user(text: &str) -> Result<String, &'static str> {
    match text.is_empty() || text.starts_with("User:") {
        true => Err("it must be a bare name; --principal takes User:NAME"),
        false => Ok(format!("User:{text}")),
    }
}

fn parse_principal(text: &str) -> Result<String, &'static str> {
    let parts = text.split_once(':').filter(|(kind, name)| !kind.is_empty() && !name.is_empty());
    parts.map(|_| text.into()).ok_or("it must be TYPE:NAME, as User:alice")
}

/// Kafka compares hosts as text, so IPv6 is written out in full, as Java does.
pub fn parse_host(text: &str) -> Result<String, &'static str> {
    match text.parse().map(|address: IpAddr| address.to_canonical()) {
        Ok(IpAddr::V4(address)) => Ok(address.to_string()),
        Ok(IpAddr::V6(address)) => Ok(address.segments().map(|it| format!("{it:x}")).join(":")),
        Err(_) if text == WILDCARD => Ok(text.into()),
        Err(_) => Err("it must be one IP address, or *: a name or a range would never match"),
    }
}

/// Whether any chosen value passes `test`. An empty list matches anything.
fn passes<T>(chosen: &[T], test: impl Fn(&T) -> bool) -> bool {
    chosen.is_empty() || chosen.iter().any(test)
}

impl AclFlags {
    fn principals(&self) -> Vec<&String> {
        self.user.iter().chain(&self.principal).collect()
    }

    fn permission(&self) -> Permission {
        if self.deny { Permission::Deny } else { Permission::Allow }
    }

    fn patterns(&self) -> Result<Vec<Pattern>> {
        let kind = if self.prefix { PatternType::Prefixed } else { PatternType::Literal };
        let mut patterns = Vec::new();
        for (resource, names) in [
            (ResourceType::Topic, &self.topic),
            (ResourceType::Group, &self.group),
            (ResourceType::TransactionalId, &self.transactional_id),
        ] {
            patterns.extend(names.iter().map(|it| Pattern { resource, kind, name: it.clone() }));
        }
        ensure!(
            !self.prefix || !patterns.is_empty(),
            "--prefix needs --topic, --group or --transactional-id"
        );
        patterns.extend(self.cluster.then(|| Pattern {
            resource: ResourceType::Cluster,
            kind: PatternType::Literal,
            name: CLUSTER_NAME.into(),
        }));
        Ok(patterns)
    }

    /// The operations named by `--operation`, or implied by `--producer` and `--consumer`.
    fn operations(&self, resource: ResourceType) -> Vec<Operation> {
        let (producing, consuming): (&[_], &[_]) = match resource {
            ResourceType::Topic => (&[Write, Describe, Create], &[Read, Describe]),
            ResourceType::Group => (&[], &[Read]),
            ResourceType::TransactionalId => (&[Write, Describe], &[]),
            _ => (&[], &[]),
        };
        let producing = producing.iter().filter(|_| self.producer);
        let consuming = consuming.iter().filter(|_| self.consumer);
        self.operation.iter().chain(producing).chain(consuming).copied().collect()
    }

    /// The ACLs to add: every combination of the principals, hosts, operations and resources.
    pub fn acls(&self) -> Result<Vec<Acl>> {
        let (principals, patterns) = (self.principals(), self.patterns()?);
        ensure!(!principals.is_empty(), "say whom it is for, with --user or --principal");
        ensure!(
            !patterns.is_empty(),
            "say what it is on, with --topic, --group, --transactional-id or --cluster"
        );
        ensure!(self.names_operations(), "give --operation, --producer or --consumer");
        let hosts = if self.host.is_empty() { &vec![WILDCARD.into()] } else { &self.host };
        let (permission, mut acls) = (self.permission(), BTreeSet::new());
        for pattern in patterns {
            let operations = self.operations(pattern.resource);
            check(&pattern, &operations)?;
            for operation in operations {
                for &principal in &principals {
                    for host in hosts.iter().cloned() {
                        let rule =
                            Rule { principal: principal.clone(), host, operation, permission };
                        let acl = Acl { pattern: pattern.clone(), rule };
                        acl.check().map_err(|why| anyhow!("the ACL is refused: {why}"))?;
                        acls.insert(acl);
                    }
                }
            }
        }
        Ok(Vec::from_iter(acls))
    }

    fn names_operations(&self) -> bool {
        self.producer || self.consumer || !self.operation.is_empty()
    }

    /// The ACLs to remove: those that match the flags exactly.
    pub fn matching(&self, all: BTreeSet<Acl>) -> Result<Vec<Acl>> {
        let (principals, patterns) = (self.principals(), self.patterns()?);
        ensure!(!principals.is_empty() || !patterns.is_empty(), "name a user or a resource");
        let matches = |Acl { pattern, rule }: &Acl| {
            rule.permission == self.permission()
                && passes(&principals, |it| **it == rule.principal)
                && passes(&patterns, |it| it == pattern)
                && passes(&self.host, |it| parse_host(&rule.host).as_ref() == Ok(it))
                && (!self.names_operations()
                    || self.operations(pattern.resource).contains(&rule.operation))
        };
        Ok(all.into_iter().filter(matches).collect())
    }

    /// The ACLs to list: the exact matches, and those that apply through a wildcard, a prefix or
    /// the operation `all`.
    pub fn applicable(&self, all: BTreeSet<Acl>) -> Result<Vec<Acl>> {
        let (principals, patterns) = (self.principals(), self.patterns()?);
        let bears = |Acl { pattern, rule }: &Acl| {
            let covers = |asked: &Pattern| match pattern.kind {
                _ if asked.resource != pattern.resource => false,
                _ if self.prefix && pattern.name.starts_with(&asked.name) => true,
                _ if asked.name == WILDCARD => true,
                PatternType::Literal => [&asked.name, WILDCARD].contains(&&*pattern.name),
                PatternType::Prefixed => asked.name.starts_with(&pattern.name),
            };
            let is_from = |it: &String| parse_host(&rule.host).as_ref() == Ok(it);
            (!self.deny || rule.permission == Permission::Deny)
                && passes(&principals, |it| [it.as_str(), EVERYONE].contains(&&*rule.principal))
                && passes(&patterns, covers)
                && (rule.host == WILDCARD || passes(&self.host, is_from))
                && (!self.names_operations()
                    || rule.operation == All
                    || self.operations(pattern.resource).contains(&rule.operation))
        };
        Ok(all.into_iter().filter(bears).collect())
    }
}

/// Rejects an ACL that a broker would store but that could never match.
fn check(Pattern { resource, kind, name }: &Pattern, operations: &[Operation]) -> Result<()> {
    let (noun, known) = (word(resource), resource.operations());
    ensure!(!operations.is_empty(), "--{noun} means nothing with this shortcut");
    ensure!(
        !name.ends_with('*') || (name == WILDCARD && *kind == PatternType::Literal),
        "* stands only alone and without --prefix. For names that begin alike, give the beginning \
         and --prefix"
    );
    for operation in operations.iter().filter(|it| **it != All) {
        ensure!(
            known.contains(operation),
            "{} means nothing for a {noun}, which has {} and all",
            word(operation),
            known.iter().map(word).collect::<Vec<_>>().join(", ")
        );
    }
    Ok(())
}
