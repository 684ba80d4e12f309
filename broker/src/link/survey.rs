//! One look at a link's source, on a worker thread: which topics, settings, ACLs and groups' offsets it
//! has, and what must change here to match.

use std::collections::{BTreeMap, BTreeSet};

use penstock_controller::TopicSync;
use penstock_coordinator::{LinkedOffset, Pattern};
use penstock_core::access::{Acl, AclFilter, PatternType, ResourceType};
use penstock_core::batch::crc32c;
use penstock_core::link_messages::SurveyReport;
use penstock_core::metadata::{Image, Link, Overrides, TopicLink};
use penstock_core::protocol::{INTERNAL_TOPICS, OFFSETS_TOPIC};
use penstock_core::{Endpoint, NodeId, Offset, PartitionId, TopicId};
use penstock_link::{
    Group, NamedPartition, Promotion, Result, Source, SourceMetadata, SourceTopic,
};

use super::settings;
use crate::node::Node;
use crate::view::layers;

/// The most problems, and the most notices, that a report lists.
const MAX_LINES: usize = 100;
const MAX_LINE_CHARS: usize = 1000;
const OFFSETS_PER_COMMIT: usize = 250;

/// What a survey knows before it asks the source.
#[derive(Clone, Copy)]
pub(super) struct Subject<'a> {
    pub name: &'a str,
    pub link: &'a Link,
    pub image: &'a Image,
    pub node: &'a Node,
    pub wall_ms: i64,
}

#[derive(Default)]
pub(super) struct Survey {
    pub report: SurveyReport,
    pub topics: Vec<TopicSync>,
    pub acls: Option<BTreeSet<Acl>>,
    pub brokers: Option<Vec<Endpoint>>,
    /// Each group's offsets, in pieces.
    pub commits: Vec<(String, Vec<LinkedOffset>)>,
    /// The partitions of those offsets.
    pub partitions: BTreeSet<PartitionId>,
}

fn add_line(lines: &mut Vec<String>, text: String) {
    match lines.len() {
        ..MAX_LINES if !lines.contains(&text) => {
            lines.push(text.chars().take(MAX_LINE_CHARS).collect())
        }
        MAX_LINES => lines.push("There are more.".into()),
        _ => {}
    }
}

fn pattern(regex: &str) -> Result<Pattern> {
    Pattern::compile(regex).map_err(|error| error.message)
}

impl Survey {
    pub fn notice(&mut self, text: String) {
        add_line(&mut self.report.notices, text);
    }

    /// Notes that a topic is not in sync, or with `None` that no topic can be known to be.
    pub fn fall_behind(&mut self, topic: Option<&str>) {
        match topic {
            Some(name) => {
                self.report.topics.get_mut(name).into_iter().for_each(|it| it.is_in_sync = false)
            }
            None => self.report.topics.values_mut().for_each(|it| it.is_in_sync = false),
        }
    }

    pub fn problem(&mut self, topic: Option<&str>, text: String) {
        self.fall_behind(topic);
        add_line(
            &mut self.report.problems,
            topic.map_or(text.clone(), |name| format!("topic {name}: {text}")),
        );
    }

    pub fn run(source: &mut dyn Source, subject: Subject) -> Result<Self> {
        let (metadata, mut survey) =
            (source.metadata(None)?.of(&subject.link.source)?, Self::default());
        let has_new = |all: &Vec<_>| all.iter().any(|it| !subject.link.source.brokers.contains(it));
        survey.brokers = Some(metadata.addresses()).filter(has_new);
        survey.read_topics(source, &metadata, subject)?;
        if subject.link.options.copies_acls {
            let outcome = survey.read_acls(source, subject);
            outcome.unwrap_or_else(|cause| survey.problem(None, cause));
        }
        survey.read_groups(source, &metadata, subject)?;
        survey.read_ends(source, &metadata);
        Ok(survey)
    }

    fn read_topics(
        &mut self,
        source: &mut dyn Source,
        metadata: &SourceMetadata,
        subject: Subject,
    ) -> Result<()> {
        let Subject { name: link_name, link, image, node, wall_ms } = subject;
        let (wanted, mut promotions) = (pattern(&link.options.topics)?, None);
        let matching = metadata.topics.iter().filter(|(name, topic)| {
            let is_internal = INTERNAL_TOPICS.contains(&name.as_str())
                || topic.as_ref().is_ok_and(|it| it.is_internal);
            !is_internal && wanted.is_match(name)
        });
        if matching.clone().next().is_none() {
            let regex = &link.options.topics;
            self.notice(format!(
                "The regex {regex} matches no topic that the link's user may describe."
            ));
        }
        let linked = image.linked_topics(link_name).map(|topic| &*topic.name);
        let mut found = Vec::new();
        for name in BTreeSet::from_iter(matching.map(|(name, _)| name.as_str()).chain(linked)) {
            let local = image.topic_named(name);
            let own = local
                .and_then(|it| image.topic_links.get(&it.id))
                .filter(|it| it.is_of(link_name, link));
            let active = own.filter(|it| !it.is_promoted);
            let mut promotion = None;
            if let (Some(local), None) = (local, active) {
                if link.options.reverses && promotions.is_none() {
                    promotions = Some(source.promotions()?);
                }
                promotion = promotions.as_mut().and_then(|all| all.remove(name));
                promotion
                    .take_if(|it| !may_reverse(it, metadata.topic(name).ok(), local.id, subject));
                if promotion.is_none() {
                    if own.is_none() {
                        self.notice(format!("Topic {name} is not copied, since this cluster has a topic of that name. Delete that one to have it copied."));
                    }
                    continue;
                }
            }
            self.report.topics.entry(name.into()).or_default().is_in_sync = true;
            let topic = metadata.topic(name);
            match topic
                .and_then(|topic| active.map_or(Ok(()), |it| topic.check_id(it)).map(|()| topic))
            {
                Ok(topic) => found.push((name, topic, active, promotion)),
                Err(_) if !metadata.topics.contains_key(name) => self.problem(Some(name), format!(
                    "the source no longer has it. Delete it here, or keep it with `penstock link promote {link_name} {name} --force`"
                )),
                Err(cause) => self.problem(Some(name), cause),
            }
        }
        let mut described = source.settings(&Vec::from_iter(found.iter().map(|it| it.0)))?;
        let defaults = layers(image, &node.config).describe_topic(&Overrides::new()).into_iter();
        let defaults = defaults.filter_map(|it| Some((it.name.into(), it.value?))).collect();
        for (name, topic, active, promotion) in found {
            let (partitions, local) = (topic.leaders.len(), image.topic_named(name));
            self.report.topics.get_mut(name).expect("it was found").ends = vec![None; partitions];
            let all =
                described.remove(name).unwrap_or(Err("the source does not describe it".into()));
            let Ok(all) = all.map_err(|cause| self.problem(Some(name), cause)) else { continue };
            let (settings, left) = settings::carry(&all, &defaults, node.remote.is_some());
            for (setting, reason) in left {
                self.notice(format!("Topic {name} does not get the setting {setting}: {reason}"));
            }
            let has_all = local.is_some_and(|it| it.partitions.len() >= partitions);
            if has_all && active.is_some_and(|it| it.settings == settings) {
                continue;
            }
            let reversals = promotion.as_ref().map_or(0, |it| it.link.reversals.saturating_add(1));
            let offsets = promotion.map(|it| {
                let all = it.offsets.into_iter().chain(std::iter::repeat(Some(Offset(0))));
                all.take(partitions).collect::<Option<Vec<_>>>()
            });
            if offsets == Some(None) {
                self.problem(Some(name), "the source has yet to say where it was promoted".into());
                continue;
            }
            let link = TopicLink {
                link: link_name.into(),
                source_cluster: link.source.cluster_id.clone(),
                source_topic: active.map_or(topic.id, |it| it.source_topic),
                since_ms: wall_ms,
                reversals,
                settings,
                is_promoted: false,
            };
            let reverses = local.map(|it| it.id).zip(offsets.flatten());
            self.fall_behind(Some(name));
            self.topics.push(TopicSync {
                name: name.into(),
                partitions: partitions as i32,
                link,
                reverses,
            });
        }
        Ok(())
    }

    fn read_acls(
        &mut self,
        source: &mut dyn Source,
        Subject { link, image, .. }: Subject,
    ) -> Result<()> {
        let (topics, groups) = (pattern(&link.options.topics)?, pattern(&link.options.groups)?);
        let (all, mut left) = source.acls()?;
        let mut wanted = BTreeSet::new();
        for acl in all {
            let is_for_many = acl.pattern.kind != PatternType::Literal || acl.pattern.name == "*";
            match acl.pattern.resource {
                _ if acl.check().is_err() => left += 1,
                ResourceType::Topic if !(is_for_many || topics.is_match(&acl.pattern.name)) => {}
                ResourceType::Group if !(is_for_many || groups.is_match(&acl.pattern.name)) => {}
                ResourceType::Topic | ResourceType::Group | ResourceType::TransactionalId => {
                    _ = wanted.insert(acl)
                }
                _ => left += 1,
            }
        }
        if left > 0 {
            self.notice(format!(
                "ACLs that are not on topics, groups or transactional ids are not copied: {left}."
            ));
        }
        let present = BTreeSet::from_iter(image.access.acls.matching(&AclFilter::default()));
        if !(wanted.is_subset(&present) && link.acls.is_subset(&wanted)) {
            self.acls = Some(wanted);
            self.fall_behind(None);
        }
        Ok(())
    }

    fn read_groups(
        &mut self,
        source: &mut dyn Source,
        metadata: &SourceMetadata,
        subject: Subject,
    ) -> Result<()> {
        let wanted = pattern(&subject.link.options.groups)?;
        if metadata.topic(OFFSETS_TOPIC).is_ok_and(|it| it.leaders.iter().any(|it| it.0.is_none()))
        {
            self.problem(None, "some of the source's groups have no coordinator".into());
        }
        for &broker in metadata.brokers.keys() {
            let groups = source.groups(broker, &|id| wanted.is_match(id));
            for Group { id, offsets } in
                groups.map_err(|cause| self.problem(None, cause)).unwrap_or_default()
            {
                match offsets {
                    Some(Ok(offsets)) => self.add_group(id, offsets, subject.image),
                    Some(Err(cause)) => self.problem(None, cause),
                    None => self.notice(format!("Share group {id} is not copied.")),
                }
            }
        }
        Ok(())
    }

    fn add_group(
        &mut self,
        group: String,
        offsets: Vec<(NamedPartition, Offset, String)>,
        image: &Image,
    ) {
        let mut linked = Vec::new();
        for ((name, index), offset, metadata) in offsets {
            let Some(topic) = self.report.topics.get_mut(&name).filter(|it| !it.ends.is_empty())
            else {
                continue;
            };
            let checksum = crc32c(format!("{index} {offset} {group}").as_bytes());
            topic.offsets_checksum = topic.offsets_checksum.wrapping_add(checksum);
            let id = image.names.get(name.as_str()).map(|&topic| PartitionId { topic, index });
            // Before a copy has begun, its log may still end where it did before a reversal.
            match id.filter(|id| {
                image
                    .partition(*id)
                    .and_then(|it| it.1.active_link())
                    .is_some_and(|it| it.has_begun())
            }) {
                Some(id) => {
                    self.partitions.insert(id);
                    linked.push((id, offset, metadata));
                }
                None => topic.is_in_sync &= index as usize >= topic.ends.len(),
            }
        }
        self.report.groups += usize::from(!linked.is_empty());
        self.commits
            .extend(linked.chunks(OFFSETS_PER_COMMIT).map(|it| (group.clone(), it.to_vec())));
    }

    fn read_ends(&mut self, source: &mut dyn Source, metadata: &SourceMetadata) {
        let mut by_leader = BTreeMap::<NodeId, Vec<NamedPartition>>::new();
        for (name, surveyed) in &self.report.topics {
            let leaders = metadata
                .topic(name)
                .into_iter()
                .flat_map(|it| &it.leaders)
                .take(surveyed.ends.len());
            for (index, leader) in (0..).zip(leaders).filter_map(|(index, it)| Some((index, it.0?)))
            {
                by_leader.entry(leader).or_default().push((name.clone(), index));
            }
        }
        for (leader, partitions) in by_leader {
            let ends = source
                .ends(leader, &partitions)
                .unwrap_or_else(|cause| vec![Err(cause); partitions.len()]);
            for ((name, index), end) in partitions.into_iter().zip(ends) {
                let end = end.map_err(|cause| self.problem(Some(&name), cause)).ok();
                self.report.topics.get_mut(&name).expect("it is listed").ends[index as usize] = end;
            }
        }
    }
}

/// Whether the source's topic was a copy of the `local` one, and was promoted after `local` last was.
fn may_reverse(
    promotion: &Promotion,
    source: Option<&SourceTopic>,
    local: TopicId,
    Subject { link, image, node, .. }: Subject,
) -> bool {
    let theirs = &promotion.link;
    let is_superseded = |ours: &TopicLink| {
        let is_of_source = ours.source_cluster == link.source.cluster_id
            && ours.source_topic == source.and_then(|it| it.id);
        ours.is_promoted && (!is_of_source || ours.reversals <= theirs.reversals)
    };
    (&theirs.source_cluster, theirs.source_topic) == (&node.cluster_id, Some(local))
        && image.topic_links.get(&local).is_none_or(|ours| is_superseded(ours))
}
