//! Checks that no transaction hangs once the faults have stopped and the producers are done.
//! Eventually every id is idle, every offset is stable, every last stable offset is at its high
//! watermark, and a partition's replicas agree that nothing is open and on each producer's last
//! marker.

use kafka_protocol::messages::describe_producers_response::ProducerState;

use super::{CheckResult, Checker};

/// Each producer that has had a transaction, its epoch, and its last marker's coordinator epoch.
pub type LastMarkers = Vec<(i64, i32, i32)>;

pub fn is_idle(id: usize, state: &str) -> CheckResult {
    match state {
        "Empty" | "CompleteAbort" | "CompleteCommit" => Ok(()),
        _ => Checker::Completion.fails(format!("id {id} stays in state {state}")),
    }
}

pub fn unstable_offsets(id: usize) -> CheckResult {
    Checker::Completion.fails(format!("the offsets of id {id} stay unstable"))
}

pub fn is_stable(index: usize, last_stable: i64, high_watermark: i64) -> CheckResult {
    if last_stable == high_watermark {
        return Ok(());
    }
    Checker::Completion
        .fails(format!("partition {index} is stable to offset {last_stable} of {high_watermark}"))
}

/// `agreed` is what the partition's replicas have said so far.
pub fn agrees(
    (index, node): (usize, usize),
    producers: &[ProducerState],
    agreed: &mut Option<LastMarkers>,
) -> CheckResult {
    if let Some(open) = producers.iter().find(|it| it.current_txn_start_offset >= 0) {
        return Checker::Completion.fails(format!(
            "on node {node}, producer {} keeps partition {index} open from offset {}",
            open.producer_id.0, open.current_txn_start_offset
        ));
    }
    let marked = producers.iter().filter(|it| it.coordinator_epoch >= 0);
    let markers: LastMarkers =
        marked.map(|it| (it.producer_id.0, it.producer_epoch, it.coordinator_epoch)).collect();
    match agreed.get_or_insert_with(|| markers.clone()) {
        others if *others == markers => Ok(()),
        others => Checker::Completion.fails(format!(
            "the producers of partition {index} are {markers:?} on node {node}, and {others:?} on \
             another"
        )),
    }
}
