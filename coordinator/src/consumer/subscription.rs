//! The topics that a member subscribes to, by name and by regular expression. Resolving them can
//! pause after any step, and resume on another thread.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use penstock_core::TopicId;
use penstock_core::access::{Authorizer, Operation, ResourceType, Subject};
use penstock_core::metadata::Image;
use serde::{Deserialize, Serialize};

use crate::pattern::Pattern;
use crate::work::{self, Budget};
use crate::{Partitions, User};

/// The memory of a topic id in a set, and of a set or a regex's entry apart from its ids.
const ID_BYTES: usize = 40;
const SET_BYTES: usize = 512;

/// The memory of a set of this many topics.
pub(super) fn set_bytes(topics: usize) -> usize {
    SET_BYTES + topics * ID_BYTES
}

pub(super) type Topics = Arc<BTreeSet<TopicId>>;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Subscription {
    pub topics: Arc<BTreeSet<String>>,
    pub regex: Option<Arc<str>>,
}

impl Subscription {
    /// Applies a heartbeat's changes. An empty regex removes the previous one.
    pub fn update(&mut self, topics: Option<BTreeSet<String>>, regex: Option<String>) {
        if let Some(topics) = topics {
            self.topics = Arc::new(topics);
        }
        self.regex = regex.map(Arc::from).or(self.regex.take()).filter(|regex| !regex.is_empty());
    }
}

/// What a target assignment needs to know of a member.
pub(super) struct Subscriber {
    pub id: String,
    pub instance: Option<String>,
    pub subscription: Subscription,
    pub user: Option<Arc<User>>,
    pub target: Arc<Partitions>,
}

/// The topics that each of a group's regexes matches.
pub(super) type RegexMatches = BTreeMap<Arc<str>, Matches>;

/// The topics that one regex matches. The regex is tried once on each name.
#[derive(Default)]
pub(super) struct Matches {
    /// The topics that `ids` covers.
    names: OrdMap<Arc<str>, TopicId>,
    /// How many of the changes since `names` a paused update has applied to `ids`.
    applied: usize,
    ids: BTreeSet<TopicId>,
}

impl Matches {
    /// Catches up with the image. After a pause, the next call must pass the same image.
    fn update(&mut self, regex: &str, image: &Image, budget: &mut Budget) -> Option<()> {
        let mut compiled = None;
        for change in self.names.diff(&image.names).skip(self.applied) {
            let (old, new) = match change {
                DiffItem::Add(name, id) => (None, Some((name, id))),
                DiffItem::Update { old, new } => (Some(old.1), Some(new)),
                DiffItem::Remove(_, id) => (Some(id), None),
            };
            let mut work = 1;
            if new.is_some() && compiled.is_none() {
                work += Pattern::compile_work(regex);
                budget.allows(work).then_some(())?;
                let pattern = compiled.insert(Pattern::compile(regex).ok());
                work += pattern.as_ref().map_or(0, Pattern::first_match_work);
            }
            let tried = new.zip(compiled.as_ref().and_then(Option::as_ref));
            budget
                .spend(work + tried.map_or(0, |((name, _), pattern)| pattern.match_work(name)))?;
            old.map(|id| self.ids.remove(id));
            let matched = tried.filter(|((name, _), pattern)| pattern.is_match(name));
            self.ids.extend(matched.map(|((_, id), _)| *id));
            self.applied += 1;
        }
        (self.names, self.applied) = (image.names.clone(), 0);
        Some(())
    }
}

/// Resolves each member's subscription to existing topics. Equal subscriptions are resolved once.
///
/// With ACLs, a regex matches only the topics that the member's user may describe. While the user
/// is unknown, it matches only the topics in the member's target. Topics listed by name were
/// authorized when the member subscribed.
#[derive(Default)]
pub(super) struct Resolver {
    /// The matches from the last resolution that no member has needed so far.
    unused: RegexMatches,
    pub matches: RegexMatches,
    known: BTreeMap<(Subscription, Option<Arc<User>>), Topics>,
    /// Each different result, which all members that have it share.
    pub distinct: BTreeSet<Topics>,
    /// The topics of the members that have been resolved, in order.
    pub resolved: Vec<Topics>,
    /// Whether the resolver paused in the middle of a regex's matches.
    pub is_matching: bool,
}

impl Resolver {
    pub fn new(matches: RegexMatches) -> Self {
        Self { unused: matches, ..Self::default() }
    }

    /// The memory of the matches and the results so far.
    pub fn bytes(&self) -> usize {
        let matches = self.matches.values().map(|matches| matches.ids.len());
        let sizes = matches.chain(self.distinct.iter().map(|topics| topics.len()));
        sizes.map(set_bytes).sum()
    }

    /// Resolves the remaining members. Returns `None` for a pause.
    pub fn advance(
        &mut self,
        members: &[Subscriber],
        image: &Image,
        authorizer: Option<&Authorizer>,
        budget: &mut Budget,
    ) -> Option<()> {
        for member in &members[self.resolved.len()..] {
            let topics = self.resolve(member, image, authorizer, budget)?;
            self.resolved.push(topics);
        }
        self.unused.clear();
        self.known.clear();
        Some(())
    }

    fn resolve(
        &mut self,
        member: &Subscriber,
        image: &Image,
        authorizer: Option<&Authorizer>,
        budget: &mut Budget,
    ) -> Option<Topics> {
        let Subscription { topics: names, regex } = &member.subscription;
        let authorizer = authorizer.filter(|_| regex.is_some());
        let key = (member.subscription.clone(), authorizer.and(member.user.clone()));
        let look_up_work = 1 + work::for_scan(names.len());
        budget.allows(look_up_work).then_some(())?;
        if let Some(topics) = self.known.get(&key) {
            return budget.spend(look_up_work).map(|()| topics.clone());
        }
        let mut matched = &BTreeSet::new();
        if let Some(regex) = regex {
            let matches = (self.matches.entry(regex.clone()))
                .or_insert_with(|| self.unused.remove(regex).unwrap_or_default());
            self.is_matching = true;
            matches.update(regex, image, budget)?;
            (self.is_matching, matched) = (false, &matches.ids);
        }
        let lacks_user = authorizer.is_some() && member.user.is_none();
        let held = if lacks_user { member.target.len() } else { 0 };
        budget.spend(1 + names.len() + matched.len() + work::for_scan(held))?;
        let mut ids = match (authorizer, member.user.as_deref()) {
            (None, _) => matched.clone(),
            (Some(_), None) => {
                member.target.iter().map(|it| it.topic).filter(|id| matched.contains(id)).collect()
            }
            (Some(authorizer), Some(User { principal, address })) => {
                let subject = Subject { principal, address: *address };
                let may_describe = |id: &TopicId| {
                    let topic = (ResourceType::Topic, &*image.topics[id].name);
                    authorizer.allows(&image.access.acls, subject, Operation::Describe, topic)
                };
                matched.iter().copied().filter(may_describe).collect()
            }
        };
        ids.extend(names.iter().filter_map(|name| image.names.get(name.as_str())));
        let topics = self.distinct.get(&ids).cloned().unwrap_or_else(|| Arc::new(ids));
        self.distinct.insert(topics.clone());
        if !lacks_user {
            self.known.insert(key, topics.clone());
        }
        Some(topics)
    }
}
