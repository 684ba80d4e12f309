//! Fuzzes the messages between nodes: Raft, the controller's messages, replicas' fetches and RPCs.
//! Each piece of the input is a byte that picks one end of a connection in a running cluster, and a
//! frame.

use crate::cluster::Cluster;
use crate::requests::{create_topic, find_coordinator, produce};
use crate::{TOPIC, share_requests};

const NODES: usize = 3;

fn start_with_topic() -> Cluster {
    let mut cluster = Cluster::start(NODES);
    let client = cluster.connect(0);
    cluster.inject(client, &create_topic(NODES as i16));
    cluster.inject(client, &find_coordinator(0));
    cluster.advance(50);
    use_each_node(&mut cluster);
    cluster
}

/// Produces, and reads as a share group, for which a leader connects to the group's coordinator.
fn use_each_node(cluster: &mut Cluster) {
    let consume = share_requests::consume(cluster.topic_id(&TOPIC));
    for node in 0..NODES {
        let client = cluster.connect(node);
        [produce()].iter().chain(&consume).for_each(|request| cluster.inject(client, request));
        cluster.advance(300);
    }
}

/// One frame of each size that the cluster has sent, addressed to an end that is open at the start.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut cluster = start_with_topic();
    let ends = cluster.inter_node_ends();
    use_each_node(&mut cluster);
    cluster.received.sort_by_key(|(_, frame)| frame.len());
    cluster.received.dedup_by_key(|(_, frame)| frame.len());
    let seed = |(end, frame): &(_, bytes::Bytes)| {
        Some(crate::joined(
            &[[&[ends.iter().position(|it| it == end)? as u8], &frame[..]].concat()],
        ))
    };
    cluster.received.iter().filter_map(seed).collect()
}

pub fn run(input: &[u8]) {
    let mut cluster = start_with_topic();
    let ends = cluster.inter_node_ends();
    for (choice, frame) in crate::pieces(input).filter_map(<[u8]>::split_first) {
        cluster.inject(ends[usize::from(*choice) % ends.len()], frame);
    }
    use_each_node(&mut cluster);
}
