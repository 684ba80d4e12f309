//! A shard's part in cluster links. Its [`fetchers`] read the records of the linked partitions that it
//! leads. One shard of the cluster also runs each link's [`surveys`], which bring over everything else.

mod fetchers;
mod settings;
mod survey;
mod surveys;

pub(crate) use fetchers::LinkFetchers;
pub(crate) use surveys::Surveys;

use penstock_core::metadata::Link;

/// Whether two states of a link read the same things in the same way.
fn reads_alike(one: &Link, other: &Link) -> bool {
    (&one.source, &one.options, one.state) == (&other.source, &other.options, other.state)
}
