//! Asks for stable offsets while transactions run. Once they are over it goes round every id, group,
//! partition and replica, again and again, until one whole round finds nothing left open.

use std::collections::VecDeque;

use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeTransactionsRequest, FindCoordinatorRequest,
    OffsetFetchRequest,
};
use penstock_core::{ErrorCode, Millis, Offset};

use super::directory::{Directory, Key};
use super::line::Reply;
use super::{Link, Role, reader, topic_name};
use crate::check::completion::{self, Marks};
use crate::check::{Verdict, offsets};
use crate::plan::TRANSACTIONAL_IDS;
use crate::stage::Stage;

/// For what was on its way when the faults stopped.
const GRACE_MS: Millis = 300;

#[derive(Default)]
pub struct Auditor {
    directory: Directory,
    questions: VecDeque<Question>,
    /// The questions are a round's.
    is_auditing: bool,
    is_satisfied: bool,
    next_at: Millis,
    /// The least offset that the answer may show.
    floor: i64,
    /// What the replicas of the partition in question have said.
    marks: Option<Marks>,
}

#[derive(Clone, Copy)]
enum Question {
    State(usize),
    Offsets(usize),
    LastStable(usize),
    /// Of a partition, on a node.
    Producers(usize, usize),
    /// The same, from this offset to the end: a follower's list of what was aborted is its own.
    Records(usize, usize, Offset),
}

impl Auditor {
    fn plan_round(&mut self, stage: &Stage) {
        self.is_auditing = true;
        self.questions.extend((0..TRANSACTIONAL_IDS).map(Question::State));
        self.questions.extend((0..TRANSACTIONAL_IDS).map(Question::Offsets));
        for index in 0..stage.plan.partitions {
            self.questions.push_back(Question::LastStable(index));
            for node in &stage.checks.partition(index).expect("the topic exists").replicas {
                self.questions.push_back(Question::Producers(index, node.0 as usize));
                self.questions.push_back(Question::Records(index, node.0 as usize, Offset(0)));
            }
        }
    }

    fn ask(&mut self, link: &mut Link, stage: &mut Stage) -> Option<()> {
        match self.questions[0] {
            Question::State(id) => {
                let node = self.directory.find(Key::Id(id), link, stage)?;
                let request = DescribeTransactionsRequest::default();
                link.line.send(
                    node,
                    &request.with_transactional_ids(vec![Key::Id(id).name()]),
                    0,
                    stage,
                );
            }
            Question::Offsets(id) => {
                let node = self.directory.find(Key::Group(id), link, stage)?;
                self.floor = offsets::floor(&stage.checks.transactions, id);
                let topic = OffsetFetchRequestTopic::default()
                    .with_name(topic_name())
                    .with_partition_indexes((0..stage.plan.partitions as i32).collect());
                let request = OffsetFetchRequest::default()
                    .with_group_id(Key::Group(id).name())
                    .with_topics(Some(vec![topic]))
                    .with_require_stable(true);
                link.line.send(node, &request, 7, stage);
            }
            Question::LastStable(index) => {
                let leader = link.leader(index, stage)?;
                self.marks = None;
                link.line.send(leader, &reader::fetch(index, Offset(0), 0), 10, stage);
            }
            Question::Producers(index, node) => {
                let topic = TopicRequest::default()
                    .with_name(topic_name())
                    .with_partition_indexes(vec![index as i32]);
                let request = DescribeProducersRequest::default().with_topics(vec![topic]);
                link.line.send(node, &request, 0, stage);
            }
            Question::Records(index, node, offset) => {
                let request = reader::fetch(index, offset, 1 << 20).with_min_bytes(0);
                link.line.send(node, &request, 11, stage);
            }
        }
        Some(())
    }

    /// Fails if a promise is broken. Otherwise gives what was found, unless there was no answer.
    fn judge(
        &mut self,
        question: Question,
        reply: Reply,
        stage: &mut Stage,
    ) -> Verdict<Option<Verdict>> {
        Ok(match question {
            Question::State(id) => {
                let found = &reply.decode::<DescribeTransactionsRequest>().transaction_states[0];
                (found.error_code == 0).then(|| completion::is_idle(id, &found.transaction_state))
            }
            Question::Offsets(id) => {
                let response = reply.decode::<OffsetFetchRequest>();
                if response.error_code != 0 {
                    return Ok(None);
                }
                let parts = &response.topics[0].partitions;
                if parts.iter().all(|it| it.error_code == ErrorCode::UnstableOffsetCommit as i16) {
                    stage.totals.add("offset fetches told to wait", 1);
                    return Ok(Some(completion::unstable_offsets(id)));
                }
                let found: Vec<_> = parts.iter().map(|it| it.committed_offset).collect();
                tracing::info!("the stable offsets of id {id} are {found:?}");
                offsets::fetched(&mut stage.checks.transactions, id, &found, self.floor)?;
                stage.totals.add("stable offsets fetched", (found[0] >= 0).into());
                stage.checks.last_offsets.insert(id, found[0]);
                Some(Ok(()))
            }
            Question::LastStable(index) => {
                let part = reader::fetched(reply);
                (part.error_code == 0 && part.high_watermark >= 0).then(|| {
                    completion::is_stable(index, part.last_stable_offset, part.high_watermark)
                })
            }
            Question::Producers(index, node) => {
                let found = &reply.decode::<DescribeProducersRequest>().topics[0].partitions[0];
                (found.error_code == 0).then(|| {
                    completion::agrees((index, node), &found.active_producers, &mut self.marks)
                })
            }
            Question::Records(index, node, mut offset) => {
                let part = reader::fetched(reply);
                if part.error_code != 0 {
                    return Ok(None);
                }
                let end = part.last_stable_offset;
                reader::filter(part, &mut offset, stage)?;
                if offset.0 < end {
                    self.questions.push_front(Question::Records(index, node, offset));
                }
                Some(Ok(()))
            }
        })
    }
}

impl Role for Auditor {
    fn act(&mut self, link: &mut Link, stage: &mut Stage) -> Millis {
        if !link.line.is_idle() || self.is_satisfied {
            return Millis::MAX;
        }
        let now = stage.agenda.now;
        if now < self.next_at {
            return self.next_at;
        }
        if self.questions.is_empty() {
            if stage.busy_transactors == 0 && now >= stage.calm_at.saturating_add(GRACE_MS) {
                self.plan_round(stage);
            } else {
                self.questions.push_back(Question::Offsets(stage.rng.usize(..TRANSACTIONAL_IDS)));
            }
        }
        self.ask(link, stage);
        Millis::MAX
    }

    fn hear(&mut self, reply: Reply, link: &mut Link, stage: &mut Stage) -> Verdict {
        if reply.is::<FindCoordinatorRequest>() {
            self.directory.hear(reply, link, stage);
            return Ok(());
        }
        let question = self.questions.pop_front().expect("a response has a request");
        match self.judge(question, reply, stage)? {
            None => link.back_off(stage),
            Some(_) if !self.is_auditing => self.next_at = stage.agenda.now + stage.rng.u64(..80),
            Some(Ok(())) if !self.questions.is_empty() => {}
            Some(finding) => {
                self.is_satisfied = finding.is_ok();
                stage.checks.left_open = finding.err();
                self.questions.clear();
                self.next_at = stage.agenda.now + 200;
            }
        }
        Ok(())
    }

    fn start_over(&mut self, _: &mut Stage) {
        self.directory.forget();
        self.questions.clear();
    }

    fn unfinished(&self, _: Option<&[Offset]>) -> Option<String> {
        (!self.is_satisfied).then(|| "the audit of transactions is not done".into())
    }
}
