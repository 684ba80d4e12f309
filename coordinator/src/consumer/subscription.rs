//! The topics that a member wants, by name and by regular expression.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use penstock_core::metadata::Image;
use penstock_core::{ApiError, ErrorCode, TopicId};
use regex_lite::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

/// Matching runs on a shard, and takes time in proportion to this.
const MAX_COMPILED_BYTES: usize = 64 << 10;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Subscription {
    pub topics: BTreeSet<String>,
    pub regex: Option<String>,
}

/// It must match a topic's whole name.
pub(crate) fn compile(regex: &str) -> Result<Regex, ApiError> {
    let build = |pattern: &str| RegexBuilder::new(pattern).size_limit(MAX_COMPILED_BYTES).build();
    build(regex).and_then(|_| build(&format!("^(?:{regex})$"))).map_err(|cause| {
        ErrorCode::InvalidRegularExpression
            .because(format!("the subscription is no regular expression: {cause}"))
    })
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
