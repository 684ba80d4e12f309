//! The topics that a member subscribes to, by name and by regular expression.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use penstock_core::TopicId;
use penstock_core::access::{Operation, ResourceType, Subject};
use penstock_core::metadata::Image;
use serde::{Deserialize, Serialize};

use super::Member;
use crate::pattern::compile;
use crate::{Context, User};

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Subscription {
    pub topics: BTreeSet<String>,
    pub regex: Option<String>,
}

impl Subscription {
    /// Applies a heartbeat's changes. An empty regex removes the previous one.
    pub fn update(&mut self, topics: Option<BTreeSet<String>>, regex: Option<String>) {
        if let Some(topics) = topics {
            self.topics = topics;
        }
        self.regex = regex.or(self.regex.take()).filter(|regex| !regex.is_empty());
    }

    fn resolve(&self, image: &Image, matches: &RegexMatches) -> BTreeSet<TopicId> {
        let mut ids: BTreeSet<_> =
            self.topics.iter().filter_map(|name| image.names.get(name.as_str())).copied().collect();
        ids.extend(self.regex.iter().flat_map(|regex| &matches.by_regex[regex]));
        ids
    }
}

/// The topics that each of a group's regexes matches. A regex is tried once on each name.
#[derive(Default)]
pub(super) struct RegexMatches {
    /// The topics that `by_regex` covers.
    names: OrdMap<Arc<str>, TopicId>,
    by_regex: BTreeMap<String, BTreeSet<TopicId>>,
}

impl RegexMatches {
    fn update(&mut self, regexes: BTreeSet<&str>, image: &Image) {
        let mut before = std::mem::take(self);
        if regexes.is_empty() {
            return;
        }
        let (mut added, mut removed) = (Vec::new(), Vec::new());
        for change in before.names.diff(&image.names) {
            let (old, new) = match change {
                DiffItem::Add(name, id) => (None, Some((name, id))),
                DiffItem::Update { old, new } => (Some(old.1), Some(new)),
                DiffItem::Remove(_, id) => (Some(id), None),
            };
            added.extend(new);
            removed.extend(old);
        }
        for regex in regexes {
            let (mut ids, untried) = match before.by_regex.remove(regex) {
                Some(ids) => (ids, added.clone()),
                None => (BTreeSet::new(), image.names.iter().collect()),
            };
            removed.iter().for_each(|id| _ = ids.remove(*id));
            if let Some(Ok(compiled)) = (!untried.is_empty()).then(|| compile(regex)) {
                ids.extend(untried.iter().filter(|it| compiled.is_match(it.0)).map(|it| it.1));
            }
            self.by_regex.insert(regex.into(), ids);
        }
        self.names = image.names.clone();
    }
}

impl Member {
    /// Whether the member's regex cannot be resolved yet. A member's user is not stored, so a new
    /// coordinator learns the user from the next heartbeat.
    pub(super) fn lacks_user(&self, ctx: &Context) -> bool {
        ctx.authorizer.is_some() && self.subscription.regex.is_some() && self.user.is_none()
    }
}

/// Resolves each member's subscription to existing topics. Equal subscriptions are resolved once.
///
/// With ACLs, a regex matches only the topics that the member's user may describe. While the user
/// is unknown, it matches only the topics in the member's target. Topics listed by name were
/// authorized when the member subscribed.
pub(super) fn resolve<'a>(
    members: impl Iterator<Item = &'a Member> + Clone,
    matches: &mut RegexMatches,
    ctx: &Context,
) -> Vec<Arc<BTreeSet<TopicId>>> {
    let regexes = members.clone().filter_map(|member| member.subscription.regex.as_deref());
    matches.update(regexes.collect(), ctx.image);
    let (image, mut matched, mut allowed) = (ctx.image, BTreeMap::new(), BTreeMap::new());
    let topics_of = |member: &'a Member| {
        let wanted = &member.subscription;
        let all = matched.entry(wanted).or_insert_with(|| Arc::new(wanted.resolve(image, matches)));
        let keeping = |is_allowed: &dyn Fn(TopicId, &str) -> bool| {
            let stays = |id: &TopicId| {
                let name = &*image.topics[id].name;
                wanted.topics.contains(name) || is_allowed(*id, name)
            };
            Arc::new(all.iter().copied().filter(stays).collect())
        };
        match (ctx.authorizer.filter(|_| wanted.regex.is_some()), &member.user) {
            (None, _) => all.clone(),
            (Some(_), None) => {
                let held: BTreeSet<_> = member.target.iter().map(|it| it.topic).collect();
                keeping(&|id, _| held.contains(&id))
            }
            (Some(authorizer), Some(user @ User { principal, address })) => {
                let subject = Subject { principal, address: *address };
                let may_describe = |_, name: &str| {
                    let topic = (ResourceType::Topic, name);
                    authorizer.allows(&image.access.acls, subject, Operation::Describe, topic)
                };
                Arc::clone(allowed.entry((wanted, user)).or_insert_with(|| keeping(&may_describe)))
            }
        }
    };
    members.map(topics_of).collect()
}
