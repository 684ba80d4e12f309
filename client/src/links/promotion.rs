//! Promotes a link's topics, once the brokers' surveys show that the source is quiet and all is copied.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use penstock_core::Offset;
use penstock_core::link_messages::{LinkAction, SurveyReport};
use penstock_core::metadata::LinkState;

use super::{LinkStatus, TopicStatus};
use crate::{Client, Error, Result, TopicPartition};

/// How long the source's logs must stay as they are.
const QUIET: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(100);

/// Where a promoted partition's copy ended.
#[derive(Clone, Debug)]
pub struct Promoted {
    pub id: TopicPartition,
    /// The first offset that is this cluster's own. `None` if the partition has no leader that can tell.
    pub offset: Option<Offset>,
    /// The source's high watermark, when it was last seen.
    pub source_end: Option<Offset>,
    pub aborted_transactions: usize,
}

fn chosen<'a>(
    status: &'a LinkStatus,
    topics: &'a [String],
) -> impl Iterator<Item = &'a TopicStatus> + Clone {
    status.linked().filter(|topic| topics.is_empty() || topics.contains(&topic.name))
}

/// What a promotion has seen so far.
struct Watch<'a> {
    /// The topics to promote, or none for all.
    topics: &'a [String],
    began: Instant,
    /// Each partition's end on the source, and when a survey first showed it.
    ends: BTreeMap<TopicPartition, (Offset, Instant)>,
    /// Since when every partition has been copied up to that end.
    copied_since: Option<Instant>,
    /// Whether only a later survey is missing. A large source is surveyed seldom, so that is no failure.
    awaits_survey: bool,
    /// The last survey's id, the checksum of its groups' offsets, and whether the one before agreed.
    offsets: (u64, Option<u32>, bool),
}

impl Watch<'_> {
    /// Returns what the promotion still waits for, if anything.
    fn obstacle(&mut self, status: &LinkStatus) -> Result<Option<String>> {
        let refuse = |why: String| Err(Error::Invalid(format!("nothing was promoted: {why}")));
        self.awaits_survey = status.survey.as_ref().is_some_and(|it| it.0 < self.began);
        let partitions = chosen(status, self.topics).flat_map(|topic| &topic.partitions);
        if status.link.state == LinkState::Paused {
            return refuse("the link is paused. Resume it first".into());
        } else if let Some((id, stop)) =
            partitions.clone().find_map(|it| Some((&it.id, it.stop.as_ref()?)))
        {
            return refuse(format!("{id} is no longer copied, since {}", stop.cause));
        }
        let Some((surveyed, survey)) = status.survey.as_ref().filter(|it| it.0 >= self.began)
        else {
            return Ok(Some(
                status
                    .problems()
                    .first()
                    .cloned()
                    .unwrap_or("the source has yet to be read".into()),
            ));
        };
        // A named topic that the survey has found may have yet to be created here.
        let unfound = self.topics.iter().filter(|name| !survey.topics.contains_key(*name));
        status.require(&Vec::from_iter(unfound.cloned()))?;
        let unsettled = self.unsettled(status, survey);
        let (now, mut left, mut stuck) = (Instant::now(), 0, None);
        for partition in partitions {
            let id = &partition.id;
            let end =
                survey.topics.get(&id.topic).and_then(|it| *it.ends.get(id.index as usize)?);
            let Some(end) = end else {
                self.copied_since = None;
                return Ok(Some(
                    survey
                        .problems
                        .first()
                        .cloned()
                        .unwrap_or(format!("the source does not say where {id} ends")),
                ));
            };
            let (first, _) = *self.ends.entry(id.clone()).or_insert((end, now));
            let latest = partition.copied().map_or(end, |copied| copied.max(end));
            if latest != first {
                return refuse(format!(
                    "the source is still being written to: {id} has gone from offset {first} to {latest}. Stop its producers first"
                ));
            }
            left += partition.copied().map_or(1, |copied| end - copied);
            stuck =
                stuck.or(partition.problem().map(|cause| format!("{id} is stuck, since {cause}")));
        }
        self.copied_since = (left == 0).then(|| self.copied_since.unwrap_or(now));
        let quiet_at = self.ends.values().map(|it| it.1 + QUIET).max();
        Ok(match self.copied_since {
            None => Some(stuck.unwrap_or(format!("records are left to copy: {left}"))),
            Some(since) if *surveyed < since || Some(*surveyed) < quiet_at => {
                self.awaits_survey = true;
                Some(
                    survey
                        .problems
                        .first()
                        .cloned()
                        .unwrap_or("the source must stay quiet for a moment".into()),
                )
            }
            Some(_) => unsettled,
        })
    }

    /// Says what is not in place yet, apart from records.
    fn unsettled(&mut self, status: &LinkStatus, survey: &SurveyReport) -> Option<String> {
        let surveyed =
            survey.topics.iter().filter(|it| self.topics.is_empty() || self.topics.contains(it.0));
        if self.offsets.0 != survey.id {
            let checksum = Some(
                surveyed.clone().fold(0u32, |sum, it| sum.wrapping_add(it.1.offsets_checksum)),
            );
            self.offsets = (survey.id, checksum, checksum == self.offsets.1);
        }
        let linked = BTreeSet::from_iter(status.linked().map(|topic| &topic.name));
        let behind = surveyed.clone().find(|(name, it)| !it.is_in_sync || !linked.contains(name));
        let problem =
            survey.problems.first().filter(|_| behind.is_some() || survey.topics.is_empty());
        problem
            .cloned()
            .or(behind.map(|it| {
                format!("topic {} has yet to get its settings or its groups' offsets", it.0)
            }))
            .or_else(|| {
                (!self.offsets.2).then(|| {
                    "groups still commit new offsets on the source. Stop their consumers".into()
                })
            })
    }
}

impl Client {
    /// Promotes the named topics, or all. Without `force` this waits for as long as the copy makes
    /// progress, and tells `waiting` what for.
    pub fn promote(
        &mut self,
        link: &str,
        topics: &[String],
        force: bool,
        mut waiting: impl FnMut(&str),
    ) -> Result<(Vec<Promoted>, LinkStatus)> {
        let began = Instant::now();
        let mut status = self.link_status(link)?;
        let mut watch = Watch {
            topics,
            began,
            ends: BTreeMap::new(),
            copied_since: None,
            awaits_survey: false,
            offsets: (0, None, false),
        };
        let (mut progress, mut deadline) = (0, began + self.timeout());
        let is_promoted =
            |name: &String| status.topics.iter().any(|it| it.name == *name && it.is_promoted);
        let is_done = status.link.state == LinkState::Promoted
            || (!topics.is_empty() && topics.iter().all(is_promoted));
        while let Some(obstacle) = if force || is_done { None } else { watch.obstacle(&status)? } {
            let copied =
                chosen(&status, topics).flat_map(|it| &it.partitions).filter_map(|it| it.copied());
            let copied: i128 = copied.map(|offset| i128::from(offset.0)).sum();
            if copied > progress || (watch.awaits_survey && status.is_healthy()) {
                (progress, deadline) = (copied, Instant::now() + self.timeout());
            } else if Instant::now() >= deadline {
                let is_read = status.survey.as_ref().is_some_and(|it| !it.1.topics.is_empty());
                let advice =
                    if is_read { "" } else { ". If the source is gone for good, use --force" };
                return Err(Error::Invalid(format!("nothing was promoted: {obstacle}{advice}")));
            }
            waiting(&obstacle);
            std::thread::sleep(POLL);
            status = self.link_status(link)?;
        }
        status.require(topics)?;
        if !force {
            status.require_any()?;
        }
        let names = Vec::from_iter(chosen(&status, topics).map(|topic| topic.name.clone()));
        self.change_link(
            link,
            LinkAction::Promote { topics: names, ends_link: topics.is_empty() },
        )?;
        Ok((self.promoted_since(&status, topics), status))
    }

    /// Waits briefly for the leaders to tell where the topics of `before` were promoted.
    fn promoted_since(&mut self, before: &LinkStatus, topics: &[String]) -> Vec<Promoted> {
        let own =
            before.topics.iter().filter(|topic| topics.is_empty() || topics.contains(&topic.name));
        let mut promoted =
            Vec::from_iter(own.flat_map(|topic| &topic.partitions).map(|it| Promoted {
                id: it.id.clone(),
                offset: None,
                source_end: it.report.as_ref().and_then(|it| it.source_end),
                aborted_transactions: it.report.as_ref().map_or(0, |it| it.open_transactions),
            }));
        // The promotion has committed, so a partition without a leader is no error.
        let _ = self.retry_for(self.timeout() / 3, |client| {
            client.refresh(Some(&[]))?;
            let topics = client.describe_links(None)?.topics;
            let logs = client.linked_logs(&topics);
            for one in &mut promoted {
                one.offset =
                    one.offset.or(logs.get(&one.id).filter(|it| it.is_final).map(|it| it.copied));
            }
            let is_known = promoted.iter().all(|it| it.offset.is_some());
            if is_known { Ok(()) } else { Err(Error::Unavailable(String::new())) }
        });
        promoted
    }
}
