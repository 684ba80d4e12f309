//! What nodes say to each other: Raft, the controller's messages, and replicas' fetches. Each piece
//! of the input is a byte that picks one end of a connection in a running cluster, then its frame.

use crate::requests::{creation, production};
use crate::rig::Rig;

const NODES: usize = 3;

fn cluster() -> Rig {
    let mut rig = Rig::start(NODES);
    let client = rig.connect(0);
    rig.inject(client, &creation(NODES as i16));
    rig.pass(50);
    rig
}

fn go_on(rig: &mut Rig) {
    for node in 0..NODES {
        let client = rig.connect(node);
        rig.inject(client, &production());
        rig.pass(300);
    }
}

/// One frame of each size that the cluster has sent, to whichever end could take it now.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut rig = cluster();
    let ends = rig.inner_ends();
    go_on(&mut rig);
    rig.heard.sort_by_key(|(_, frame)| frame.len());
    rig.heard.dedup_by_key(|(_, frame)| frame.len());
    let seed = |(end, frame): &(_, bytes::Bytes)| {
        Some(crate::joined(
            &[[&[ends.iter().position(|it| it == end)? as u8], &frame[..]].concat()],
        ))
    };
    rig.heard.iter().filter_map(seed).collect()
}

pub fn run(input: &[u8]) {
    let mut rig = cluster();
    let ends = rig.inner_ends();
    for (choice, frame) in crate::pieces(input).filter_map(<[u8]>::split_first) {
        rig.inject(ends[usize::from(*choice) % ends.len()], frame);
    }
    go_on(&mut rig);
}
