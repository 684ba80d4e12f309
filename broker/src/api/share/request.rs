//! Checks a ShareFetch or a ShareAcknowledge. A share session outlives a request, so the connection
//! keeps the state and starts the work.

use kafka_protocol::protocol::StrBytes;
use penstock_coordinator::share::{AcknowledgeType, Acknowledgements, RecordLimit, require_level};
use penstock_core::{Millis, Offset, PartitionId, TopicId};

use super::response::refusal;
use crate::api::prelude::*;
use crate::api::share_call::{FetchLimits, ShareCall};

const MAX_MEMBER_ID_BYTES: usize = 255;
const RECORD_LIMIT_MODE: i8 = 1;

const BATCH: Field = Struct(&[INT64, INT64, Each(&INT8)]);
const TOPICS: Field = Each(&Struct(&[UUID, Each(&Struct(&[INT32, Each(&BATCH)]))]));

/// A batch of acknowledgements: its first and last offsets, and one type for all or one for each.
type Batch<'a> = (i64, i64, &'a [i8]);

fn invalid<T>(cause: impl Into<String>) -> Outcome<T> {
    Err(ErrorCode::InvalidRequest.because(cause))
}

/// Adds a batch of acknowledgements, as runs of one type.
fn add_batch(all: &mut Acknowledgements, (first, last, types): Batch, may_renew: bool) -> Outcome {
    let next = all.last().map_or(0, |(offsets, _)| offsets.end.0);
    if !(next <= first && first <= last && last < i64::MAX) {
        return invalid(format!(
            "offsets {first} to {last} are negative, out of order or named twice"
        ));
    }
    let (count, mut start) = (last - first + 1, Offset(first));
    if ![1, count].contains(&(types.len() as i64)) {
        return invalid(format!("{count} offsets have {} acknowledge types", types.len()));
    }
    for run in types.chunk_by(PartialEq::eq) {
        let kind = match AcknowledgeType::ALL.get(run[0] as usize) {
            Some(AcknowledgeType::Renew) if !may_renew => {
                return invalid("a renewal needs version 2 and IsRenewAck");
            }
            Some(kind) => *kind,
            None => return invalid(format!("there is no acknowledge type {}", run[0])),
        };
        let end = start + if types.len() == 1 { count } else { run.len() as i64 };
        all.push((std::mem::replace(&mut start, end)..end, kind));
    }
    Ok(())
}

fn begin(
    group: Option<GroupId>,
    member: Option<StrBytes>,
    epoch: i32,
    call: &Call,
) -> Outcome<ShareCall> {
    require_level(call.ctx.view.image.level)?;
    let Some(GroupId(group)) = group.filter(|id| !id.is_empty()) else {
        return invalid("the request names no group");
    };
    call.auth().require(Operation::Read, (ResourceType::Group, &group))?;
    let Some(member) = member.filter(|id| (1..=MAX_MEMBER_ID_BYTES).contains(&id.len())) else {
        return invalid(format!("a member id has 1 to {MAX_MEMBER_ID_BYTES} bytes"));
    };
    let (partitions, forgotten, limits) = Default::default();
    Ok(ShareCall { group, member, epoch, partitions, forgotten, limits })
}

/// Adds the partitions of either request to a [`ShareCall`].
macro_rules! add_topics {
    ($share:expr, $request:expr) => {
        for (topic, one) in
            $request.topics.iter().flat_map(|it| it.partitions.iter().map(|one| (it.topic_id, one)))
        {
            let id = PartitionId { topic: TopicId(topic.into()), index: one.partition_index };
            let listed = $share.partitions.entry(id).or_insert(Ok(Vec::new()));
            for it in &one.acknowledgement_batches {
                let batch = (it.first_offset, it.last_offset, &*it.acknowledge_types);
                if let Ok(all) = listed
                    && let Err(fault) = add_batch(all, batch, $request.is_renew_ack)
                {
                    *listed = Err(fault);
                }
            }
        }
    };
}

fn step(share: Outcome<ShareCall>, call: &mut Call) -> Step {
    share.map_or_else(|error| refusal(&error, call), |share| Step::Share(Box::new(share)))
}

fn fetch_call(request: ShareFetchRequest, call: &Call) -> Outcome<ShareCall> {
    let mut share = begin(request.group_id, request.member_id, request.share_session_epoch, call)?;
    let numbers = [request.max_wait_ms, request.min_bytes, request.max_bytes, request.max_records];
    if request.is_renew_ack && numbers != [0; 4] {
        return invalid(
            "a fetch that renews locks must have 0 for its wait, its bytes and its records",
        );
    }
    if !(0..=RECORD_LIMIT_MODE).contains(&request.share_acquire_mode) {
        return invalid(format!("there is no acquire mode {}", request.share_acquire_mode));
    }
    let [max_wait_ms, min_bytes, max_bytes, max_records] = numbers.map(|it| it.max(0) as usize);
    let is_strict = request.share_acquire_mode == RECORD_LIMIT_MODE;
    let records = RecordLimit { max_records: max_records as i64, is_strict };
    share.limits =
        Some(FetchLimits { max_wait_ms: max_wait_ms as Millis, min_bytes, max_bytes, records });
    add_topics!(share, request);
    for forgotten in &request.forgotten_topics_data {
        let topic = TopicId(forgotten.topic_id.into());
        share
            .forgotten
            .extend(forgotten.partitions.iter().map(|&index| PartitionId { topic, index }));
    }
    Ok(share)
}

impl Handler for ShareFetchRequest {
    const SHAPE: &'static [Field] = &[
        TEXT,
        TEXT,
        INT32,
        INT32,
        INT32,
        INT32,
        INT32,
        INT32,
        since(2, &INT8),
        since(2, &INT8),
        TOPICS,
        Each(&Struct(&[UUID, Each(&INT32)])),
    ];

    fn handle(self, call: &mut Call) -> Step {
        step(fetch_call(self, call), call)
    }
}

impl Handler for ShareAcknowledgeRequest {
    const SHAPE: &'static [Field] = &[TEXT, TEXT, INT32, since(2, &INT8), TOPICS];

    fn handle(self, call: &mut Call) -> Step {
        let share = begin(self.group_id, self.member_id, self.share_session_epoch, call);
        let share = share.map(|mut share| {
            add_topics!(share, self);
            share
        });
        step(share, call)
    }
}
