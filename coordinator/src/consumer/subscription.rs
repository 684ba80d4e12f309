//! The topics that a member subscribes to, by name and by regular expression.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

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

    fn resolve(&self, image: &Image) -> BTreeSet<TopicId> {
        let mut ids: BTreeSet<_> =
            self.topics.iter().filter_map(|name| image.names.get(name.as_str())).copied().collect();
        if let Some(regex) = self.regex.as_deref().and_then(|regex| compile(regex).ok()) {
            let matched = image.names.iter().filter(|(name, _)| regex.is_match(name));
            ids.extend(matched.map(|(_, id)| *id));
        }
        ids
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
    members: impl Iterator<Item = &'a Member>,
    ctx: &Context,
) -> Vec<Arc<BTreeSet<TopicId>>> {
    let (image, mut matched, mut allowed) = (ctx.image, BTreeMap::new(), BTreeMap::new());
    let topics_of = |member: &'a Member| {
        let wanted = &member.subscription;
        let all = matched.entry(wanted).or_insert_with(|| Arc::new(wanted.resolve(image)));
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
