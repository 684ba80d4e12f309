//! A link's state, put together from the metadata, the last survey and the partitions' leaders.

use std::sync::Arc;
use std::time::{Duration, Instant};

use penstock_core::Offset;
use penstock_core::link_messages::{DescribedLink, LinkedLogReport, SurveyReport};
use penstock_core::metadata::{LinkState, LinkStop, TopicLink};
use serde_json::{Value, json};

use crate::{Client, Error, Result, TopicPartition};

#[derive(Clone, Debug)]
pub struct LinkStatus {
    pub name: String,
    pub link: DescribedLink,
    /// The last survey, and a time no later than its start.
    pub survey: Option<(Instant, Arc<SurveyReport>)>,
    pub topics: Vec<TopicStatus>,
}

#[derive(Clone, Debug)]
pub struct TopicStatus {
    pub name: String,
    pub is_promoted: bool,
    pub partitions: Vec<PartitionStatus>,
}

#[derive(Clone, Debug)]
pub struct PartitionStatus {
    pub id: TopicPartition,
    pub stop: Option<LinkStop>,
    /// `None` if no leader has answered.
    pub report: Option<LinkedLogReport>,
}

impl PartitionStatus {
    pub fn copied(&self) -> Option<Offset> {
        self.report.as_ref().map(|report| report.copied)
    }

    /// Why the partition is stuck, if it is.
    pub fn problem(&self) -> Option<&str> {
        match (&self.stop, &self.report) {
            (Some(stop), _) => Some(&stop.cause),
            (_, Some(report)) => report.problem.as_deref(),
            (_, None) => Some("no leader of the partition answers in this cluster"),
        }
    }
}

impl TopicStatus {
    /// The lag in records, if it is known for every partition, and the longest lag in time.
    pub fn lag(&self) -> (Option<i64>, Option<Duration>) {
        let reports =
            self.partitions.iter().map(|it| it.report.as_ref().filter(|_| !self.is_promoted));
        let longest = reports.clone().flatten().map(|it| Duration::from_millis(it.lag_ms)).max();
        (reports.map(|it| it?.lag_records()).sum(), longest)
    }

    pub fn state(&self) -> &'static str {
        match self.stuck().next() {
            _ if self.is_promoted => "promoted",
            Some(_) => "stuck",
            None => "linked",
        }
    }

    pub fn stuck(&self) -> impl Iterator<Item = (&PartitionStatus, &str)> {
        let copied = self.partitions.iter().filter(|_| !self.is_promoted);
        copied.filter_map(|partition| Some((partition, partition.problem()?)))
    }
}

impl LinkStatus {
    pub fn linked(&self) -> impl Iterator<Item = &TopicStatus> + Clone {
        self.topics.iter().filter(|topic| !topic.is_promoted)
    }

    /// The lag of the topics that are still copied, as in [`TopicStatus::lag`].
    pub fn lag(&self) -> (Option<i64>, Option<Duration>) {
        let lags = self.linked().map(TopicStatus::lag);
        (lags.clone().map(|it| it.0).sum(), lags.filter_map(|it| it.1).max())
    }

    pub fn problems(&self) -> &[String] {
        self.survey.as_ref().map_or(&[], |survey| &survey.1.problems)
    }

    pub fn notices(&self) -> &[String] {
        self.survey.as_ref().map_or(&[], |survey| &survey.1.notices)
    }

    /// Fails unless the link has all these topics.
    pub fn require(&self, topics: &[String]) -> Result<()> {
        let other = topics.iter().find(|name| self.topics.iter().all(|it| it.name != **name));
        other.map_or(Ok(()), |name| {
            Err(Error::Invalid(format!("link {} does not copy topic {name}", self.name)))
        })
    }

    /// Fails if the link has no topic at all, which a mistake in its regex would otherwise hide.
    pub fn require_any(&self) -> Result<()> {
        let reasons = [self.problems(), self.notices()].concat().join(" ");
        let none = || {
            Error::Invalid(
                format!("link {} copies no topic. {reasons}", self.name).trim_end().into(),
            )
        };
        self.topics.first().map(drop).ok_or_else(none)
    }

    /// What `link status --json` prints, and the console reads.
    pub fn to_json(&self) -> Value {
        let seconds = |time: Option<Duration>| time.map(|it| it.as_secs_f64());
        let topics = self.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|it| {
                let report = it.report.as_ref().filter(|_| !topic.is_promoted);
                json!({
                    "partition": it.id.index,
                    "copied_offset": it.copied(),
                    "source_end_offset": report.and_then(|it| it.source_end),
                    "lag_records": report.and_then(LinkedLogReport::lag_records),
                    "lag_seconds": report.map(|it| it.lag_ms as f64 / 1e3),
                    "is_stopped": it.stop.is_some(),
                    "problem": it.problem().filter(|_| !topic.is_promoted),
                })
            });
            let (records, time) = topic.lag();
            json!({
                "name": topic.name,
                "state": topic.state(),
                "lag_records": records,
                "lag_seconds": seconds(time),
                "partitions": Value::from_iter(partitions),
            })
        });
        let (DescribedLink { bootstrap, source_cluster, options, state, survey }, lag) =
            (&self.link, self.lag());
        json!({
            "name": self.name,
            "state": state,
            "healthy": self.is_healthy(),
            "source": Vec::from_iter(bootstrap.iter().map(ToString::to_string)),
            "source_cluster_id": source_cluster,
            "topics_regex": options.topics,
            "groups_regex": options.groups,
            "copies_acls": options.copies_acls,
            "throttle_bytes_per_second": options.throttle,
            "group_count": survey.as_ref().map(|it| it.1.groups),
            "lag_records": lag.0,
            "lag_seconds": seconds(lag.1),
            "problems": self.problems(),
            "notices": self.notices(),
            "topics": Value::from_iter(topics),
        })
    }

    pub fn is_healthy(&self) -> bool {
        self.problems().is_empty() && self.topics.iter().all(|topic| topic.stuck().next().is_none())
    }
}

impl Client {
    /// The status of one link, or of all.
    pub fn link_statuses(&mut self, only: Option<&str>) -> Result<Vec<LinkStatus>> {
        let asked = Instant::now();
        let mut links = self
            .retry(|client| client.refresh(Some(&[])).and_then(|_| client.describe_links(None)))?;
        let lacks_survey =
            links.links.values().any(|it| it.state == LinkState::Active && it.survey.is_none());
        if let Some(coordinator) = links.coordinator.filter(|_| lacks_survey) {
            for (name, theirs) in self.describe_links(Some(coordinator)).unwrap_or_default().links {
                links.links.entry(name).and_modify(|link| link.survey = theirs.survey);
            }
        }
        links.links.retain(|name, _| only.is_none_or(|it| it == name));
        let is_own = |link: &TopicLink| {
            links.links.get(&*link.link).is_some_and(|it| it.source_cluster == link.source_cluster)
        };
        links.topics.retain(|_, topic| is_own(&topic.link));
        let mut logs = self.linked_logs(&links.topics);
        let statuses = links.links.into_iter().map(|(name, link)| {
            let survey = link.survey.clone().and_then(|(age_ms, report)| {
                Some((asked.checked_sub(Duration::from_millis(age_ms))?, report))
            });
            let own = links.topics.iter().filter(|(_, topic)| *topic.link.link == name);
            let topics = own.map(|(name, topic)| {
                let ends = survey
                    .as_ref()
                    .and_then(|it| it.1.topics.get(name))
                    .map_or(&[][..], |it| &it.ends);
                let partitions = topic.stops.iter().enumerate().map(|(index, stop)| {
                    let id = TopicPartition::new(name, index as i32);
                    let mut report = logs.remove(&id);
                    // A leader that is stuck or throttled knows only an earlier end.
                    let surveyed = ends.get(index).copied().flatten();
                    let is_read = link.state != LinkState::Paused;
                    report.iter_mut().for_each(|it| {
                        it.source_end = it.source_end.max(surveyed).filter(|_| is_read)
                    });
                    PartitionStatus { id, stop: stop.clone(), report }
                });
                TopicStatus {
                    name: name.clone(),
                    is_promoted: topic.link.is_promoted,
                    partitions: partitions.collect(),
                }
            });
            LinkStatus { topics: topics.collect(), name, link, survey }
        });
        Ok(statuses.collect())
    }

    pub fn link_status(&mut self, name: &str) -> Result<LinkStatus> {
        self.link_statuses(Some(name))?
            .pop()
            .ok_or_else(|| Error::Invalid(format!("there is no link {name}")))
    }
}
