//! The topics that a member wants, by name and by regular expression.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use penstock_core::TopicId;
use penstock_core::metadata::Image;
use serde::{Deserialize, Serialize};

use crate::pattern::compile;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Subscription {
    pub topics: BTreeSet<String>,
    pub regex: Option<String>,
}

impl Subscription {
    /// An empty expression removes the one before.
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
            ids.extend(
                image.names.iter().filter(|(name, _)| regex.is_match(name)).map(|(_, id)| *id),
            );
        }
        ids
    }
}

/// The existing topics of each subscription. Most members share theirs, which is resolved once.
pub(super) fn resolve<'a>(
    all: impl Iterator<Item = &'a Subscription>,
    image: &Image,
) -> Vec<Rc<BTreeSet<TopicId>>> {
    let mut known = BTreeMap::new();
    all.map(|one| Rc::clone(known.entry(one).or_insert_with(|| Rc::new(one.resolve(image)))))
        .collect()
}
