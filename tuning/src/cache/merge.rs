//! Adds several nodes' reports up to one for their cluster.

use std::collections::BTreeMap;

use super::report::{FORMAT_VERSION, least, sum_groups, sum_topics};
use super::{ClientHits, Hits, NodeSummary, Report, TopicHits};

/// Sums hits. The recent hit rate is that of the bytes which all the nodes served lately.
fn sum_hits(all: impl IntoIterator<Item = Hits>) -> Hits {
    let (mut now, mut before) = ([0u64; 2], [0u64; 2]);
    for hits in all {
        let recent = [hits.recent_cache_bytes, hits.recent_disk_bytes];
        for (at, bytes) in [hits.cache_bytes, hits.disk_bytes].into_iter().enumerate() {
            now[at] = now[at].saturating_add(bytes);
            before[at] = before[at].saturating_add(bytes.saturating_sub(recent[at]));
        }
    }
    Hits::new(now, Some(before))
}

fn sum_hits_by_name<'a>(
    all: impl Iterator<Item = (&'a String, Hits)>,
) -> impl Iterator<Item = (String, Hits)> {
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    all.for_each(|(name, hits)| by_name.entry(name).or_default().push(hits));
    by_name.into_iter().map(|(name, hits)| (name.clone(), sum_hits(hits)))
}

fn sum(bytes: impl Iterator<Item = u64>) -> u64 {
    bytes.fold(0, u64::saturating_add)
}

impl Report {
    /// Combines nodes' reports. `missing` has each other node, with why it gave none.
    pub(super) fn of_nodes(reports: Vec<Self>, missing: Vec<(i32, String)>) -> Self {
        let each = || reports.iter();
        let partial = || each().filter(|one| !one.holds_everything);
        let holds_everything = partial().next().is_none();
        let topics = each().flat_map(|one| &one.topics).map(|it| (&it.topic, it.hits));
        let clients = each().flat_map(|one| &one.clients).map(|it| (&it.client_id, it.hits));
        let is_alone = reports.len() + missing.len() == 1;
        let notes = each().flat_map(|one| {
            let node = one.node_id.filter(|_| !is_alone);
            one.notes
                .iter()
                .map(move |note| node.map_or(note.clone(), |id| format!("Node {id}: {note}")))
        });
        let left_out = missing.iter().map(|(id, why)| format!("Node {id} is left out: {why}"));
        let notes = left_out.chain(notes).collect();
        let failed = missing.into_iter().map(|(id, why)| NodeSummary::missing(id, why));
        let mut nodes: Vec<_> = each().flat_map(|one| one.nodes.clone()).chain(failed).collect();
        nodes.sort_by_key(|node| node.node_id);
        let mut whole = Self {
            format_version: FORMAT_VERSION,
            node_id: each().next().filter(|_| is_alone).and_then(|one| one.node_id),
            nodes,
            age_seconds: each().map(|one| one.age_seconds).fold(0.0, f64::max),
            size_bytes: sum(each().map(|one| one.size_bytes)),
            resident_bytes: sum(each().map(|one| one.resident_bytes)),
            bucket_bytes: sum(each().map(|one| one.bucket_bytes)),
            headroom_bytes: each().filter_map(|one| one.headroom_bytes).min(),
            history_seconds: match holds_everything {
                true => each().filter_map(|one| one.history_seconds).reduce(f64::max),
                false => least(partial().map(|one| one.history_seconds)),
            },
            holds_everything,
            measured_seconds: least(each().map(|one| one.measured_seconds)),
            hits: Some(sum_hits(each().filter_map(|one| one.hits))),
            topics: sum_hits_by_name(topics)
                .map(|(topic, hits)| TopicHits { topic, hits })
                .collect(),
            clients: sum_hits_by_name(clients)
                .map(|(client_id, hits)| ClientHits { client_id, hits })
                .collect(),
            groups: sum_groups(each().flat_map(|one| one.groups.clone())),
            topic_totals: sum_topics(each().flat_map(|one| one.topic_totals.clone())),
            partition_count: each().map(|one| one.partition_count).fold(0, usize::saturating_add),
            partitions: Vec::new(),
            notes,
        };
        whole.partitions = reports.into_iter().flat_map(|one| one.partitions).collect();
        whole.sort_partitions();
        whole
    }
}

#[cfg(test)]
mod tests {
    use super::super::ScannedLog;
    use super::*;

    fn node(id: i32, is_leader: bool, cached_from: u64, hits: Hits) -> Report {
        let log = ScannedLog::example(10_000, std::slice::from_ref(&(cached_from..10_000)));
        let log = ScannedLog { is_leader: Some(is_leader), ..log };
        let report = Report::new(&[log], Default::default(), 10_000);
        Report { hits: Some(hits), ..report }.of_node(id)
    }

    #[test]
    fn a_topic_total_counts_every_replica_and_takes_its_history_from_the_leaders() {
        let leader = node(2, true, 4000, Hits::new([900, 100], Some([600, 100])));
        let follower = node(1, false, 9000, Hits::new([0, 1000], Some([0, 900])));
        let whole = Report::of_nodes(vec![follower, leader], vec![(3, "it is down".into())]);
        let [total] = &whole.topic_totals[..] else { panic!("{whole:?}") };
        assert_eq!((total.replicas, total.size_bytes, total.resident_bytes), (2, 20_000, 7000));
        assert_eq!((total.leader_size_bytes, total.leader_resident_bytes), (10_000, 6000));
        assert_eq!((total.history_seconds, whole.history_seconds), (Some(6.0), Some(1.0)));
        let hits = whole.hits.unwrap();
        assert_eq!((hits.hit_rate, hits.recent_hit_rate), (Some(0.45), Some(0.75)));
        let errors: Vec<_> =
            whole.nodes.iter().map(|it| (it.node_id, it.error.is_some())).collect();
        assert_eq!((whole.node_id, &errors[..]), (None, &[(1, false), (2, false), (3, true)][..]));
        assert_eq!(whole.notes, ["Node 3 is left out: it is down"]);
    }
}
