//! Cluster links: an operator's changes to them, and their leaders' commits. A change to what a
//! partition's leader may do comes with a new leader epoch, so that the leader starts afresh.

mod sync;

use std::collections::BTreeSet;
use std::sync::Arc;

use penstock_core::link_messages::{LinkAction, LinkChange};
use penstock_core::metadata::{CopyPhase, Link, LinkState, PartitionLink, Record, TopicLink};
use penstock_core::{ErrorCode, LeaderEpoch, NodeId, TopicId};

use super::delta::MetadataDelta;
use super::topics::check_topic_name;
use crate::{LinkCommit, Outcome};
pub(super) use sync::sync;

const MAX_LINKS: usize = 100;

fn find(delta: &MetadataDelta, name: &str) -> Outcome<Link> {
    let link = delta.image().links.get(name).map(|link| Link::clone(link));
    link.ok_or_else(|| {
        ErrorCode::ResourceNotFound.because(format!("There is no link {name:.255}."))
    })
}

pub(super) fn alter(delta: &mut MetadataDelta, LinkChange { name, action }: LinkChange) -> Outcome {
    let refuse = |why: String| Err(ErrorCode::InvalidRequest.because(why));
    let linked = BTreeSet::from_iter(delta.image().linked_topics(&name).map(|topic| topic.id));
    let link = match (action, find(delta, &name)) {
        (LinkAction::Create(..), Ok(_)) => {
            return Err(
                ErrorCode::DuplicateResource.because(format!("Link {name} already exists."))
            );
        }
        (LinkAction::Create(..), _) if check_topic_name(&name).is_err() => {
            return refuse(
                "A link's name may have up to 249 ASCII letters, digits, '.', '_' and '-'.".into(),
            );
        }
        (LinkAction::Create(..), _) if delta.image().links.len() >= MAX_LINKS => {
            return refuse(format!("The cluster has its limit of {MAX_LINKS} links."));
        }
        (LinkAction::Create(source, options), _) => {
            delta.check_room()?;
            Some(Link { source, options, state: LinkState::Active, acls: BTreeSet::new() })
        }
        (_, Err(error)) => return Err(error),
        (LinkAction::Alter(Some(source), _), Ok(link))
            if source.cluster_id != link.source.cluster_id =>
        {
            let (now, before) = (source.cluster_id, link.source.cluster_id);
            return refuse(format!(
                "That address leads to cluster {now}, and link {name} is to {before}."
            ));
        }
        (
            LinkAction::Alter(None, _) | LinkAction::Pause | LinkAction::Resume { .. },
            Ok(Link { state: LinkState::Promoted, .. }),
        ) => {
            return refuse(format!("Link {name} has been promoted, and copies nothing any more."));
        }
        (LinkAction::Alter(source, options), Ok(link)) => {
            Some(Link { source: source.unwrap_or(link.source), options, ..link })
        }
        (LinkAction::Pause, Ok(link)) => Some(Link { state: LinkState::Paused, ..link }),
        (LinkAction::Resume { skips_deleted }, Ok(link)) => {
            edit_partitions(delta, &linked, |link, _| {
                let stop = link.stop.take();
                if skips_deleted && stop.is_some_and(|it| it.is_skippable) {
                    link.phase = CopyPhase::Skipping;
                }
            });
            Some(Link { state: LinkState::Active, ..link })
        }
        (LinkAction::Promote { topics, ends_link }, Ok(link)) => {
            let image = delta.image();
            let id_of = |topic: &String| {
                let is_own = |id: &&TopicId| {
                    image.topic_links.get(*id).is_some_and(|it| it.is_of(&name, &link))
                };
                let other = || format!("Link {name} does not copy topic {topic:.255}.");
                let id = image.names.get(topic.as_str()).filter(is_own);
                id.copied().ok_or_else(|| ErrorCode::InvalidRequest.because(other()))
            };
            let named = topics.iter().map(id_of).collect::<Outcome<BTreeSet<_>>>()?;
            promote(delta, &(&named & &linked));
            let has_ended = ends_link && linked.is_subset(&named);
            Some(Link { state: if has_ended { LinkState::Promoted } else { link.state }, ..link })
        }
        (LinkAction::Delete, Ok(_)) => {
            promote(delta, &linked);
            // A later link of this name must not take the topics for its own.
            for (id, of_topic) in
                delta.image().topic_links.clone().iter().filter(|it| *it.1.link == name)
            {
                let unnamed = TopicLink { link: "".into(), ..TopicLink::clone(of_topic) };
                delta.push(Record::TopicLink(*id, Arc::new(unnamed)));
            }
            None
        }
    };
    match &link {
        Some(link) => tracing::info!("link {name} from {:?} is {:?}", link.source, link.state),
        None => tracing::info!("deleting link {name}"),
    }
    delta.push(Record::Link(name.into(), link.map(Arc::new)));
    Ok(())
}

fn promote(delta: &mut MetadataDelta, topics: &BTreeSet<TopicId>) {
    edit_partitions(delta, topics, |link, epoch| link.promoted_in = Some(epoch));
    for id in topics {
        tracing::info!("promoting topic {}", delta.image().topics[id].name);
        let link =
            TopicLink { is_promoted: true, ..TopicLink::clone(&delta.image().topic_links[id]) };
        delta.push(Record::TopicLink(*id, Arc::new(link)));
    }
}

/// `change` is given the leader epoch that the partition gets if its link changes.
fn edit_partitions(
    delta: &mut MetadataDelta,
    topics: &BTreeSet<TopicId>,
    change: impl Fn(&mut PartitionLink, LeaderEpoch),
) {
    delta.edit_all(
        |topic, _| topics.contains(&topic.id),
        |edit| {
            let (before, epoch) =
                (edit.next.link.clone(), LeaderEpoch(edit.next.leader_epoch.0 + 1));
            change(edit.next.link.get_or_insert_default(), epoch);
            if edit.next.link != before {
                edit.bump_leader_epoch();
            }
        },
    );
}

/// Takes a commit from the partition's leader alone, which learns the outcome from the metadata.
pub(super) fn commit(delta: &mut MetadataDelta, from: NodeId, commit: LinkCommit) {
    delta.edit(commit.partition, |edit| {
        let leads = (edit.next.leader, edit.next.leader_epoch) == (Some(from), commit.leader_epoch);
        let link = edit.next.link.as_mut().filter(|it| leads && it.promoted_in.is_none());
        match (link, commit.outcome) {
            (Some(link), Ok(start)) if !link.has_begun() => {
                let restarts = start > link.start;
                (link.start, link.phase) = (link.start.max(start), CopyPhase::Begun);
                if restarts {
                    edit.bump_leader_epoch();
                }
            }
            (Some(link), Err(stop)) => _ = link.stop.get_or_insert(stop),
            _ => {}
        }
    });
}
