//! One coordinator, with the group `g` and the topic `t7`, driven request by request.

use penstock_core::{LeaderEpoch, Offset};

use super::*;
use crate::{
    ConsumerGroupHeartbeat, Job, MemberIdentity, OffsetAndMetadata, Reply, Request, Response,
};

pub(super) struct Fixture {
    pub image: Image,
    pub coordinator: Coordinator,
    pub log: Vec<Record>,
    pub now_ms: Millis,
}

impl Fixture {
    pub fn new() -> Self {
        let mut image = Image::default();
        set_topic(&mut image, 7, 2);
        let config = GroupConfig { initial_rebalance_delay_ms: 0, ..config() };
        Self { coordinator: loaded(&[], config, 0, &image), image, log: Vec::new(), now_ms: 1 }
    }

    pub fn try_request(&mut self, request: Request) -> Reply {
        self.try_request_to("g", request)
    }

    pub fn try_request_to(&mut self, group: &str, request: Request) -> Reply {
        self.coordinator.handle(0, group, request, at(self.now_ms), &self.image);
        let mut effects = self.coordinator.take_effects();
        self.log.append(&mut effects.records);
        effects.replies.pop().unwrap().1
    }

    pub fn request(&mut self, request: Request) -> Response {
        self.try_request(request).unwrap()
    }

    pub fn tick(&mut self, now_ms: Millis) {
        self.now_ms = now_ms;
        self.coordinator.tick(at(now_ms), &self.image);
        self.log.append(&mut self.coordinator.take_effects().records);
    }

    /// Runs jobs until none is left, and returns how many pieces they took.
    pub fn run_jobs(&mut self) -> usize {
        let mut pieces = 0;
        while let Some(job) = self.coordinator.take_job() {
            self.run_job(job);
            pieces += 1;
        }
        pieces
    }

    pub fn run_job(&mut self, mut job: Box<Job>) {
        job.run();
        self.coordinator.job_returned(job, at(self.now_ms), &self.image);
        self.log.append(&mut self.coordinator.take_effects().records);
    }

    pub fn commit(&mut self, retention_ms: Option<i64>) {
        let position = OffsetAndMetadata {
            offset: Offset(258),
            leader_epoch: LeaderEpoch(3),
            metadata: "m".into(),
        };
        let identity = MemberIdentity { generation: -1, ..MemberIdentity::default() };
        self.request(Request::Commit {
            identity,
            offsets: vec![(("t7".into(), 1), position)],
            retention_ms,
            topic_ids: None,
        });
    }

    pub fn heartbeat(&mut self, generation: i32) {
        self.heartbeat_as("m", generation, None);
    }

    /// Sends a heartbeat, and returns the member's epoch and assignment.
    pub fn heartbeat_as(
        &mut self,
        member: &str,
        generation: i32,
        owned: Option<&Partitions>,
    ) -> (i32, Partitions) {
        let heartbeat = ConsumerGroupHeartbeat {
            identity: MemberIdentity { member: member.into(), instance: None, generation },
            topics: Some(["t7".into()].into()),
            rebalance_timeout_ms: Some(1),
            owned: owned.cloned(),
            ..ConsumerGroupHeartbeat::default()
        };
        match self.request(Request::ConsumerHeartbeat(Box::new(heartbeat))) {
            Response::ConsumerGroupHeartbeat { epoch, assignment, .. } => {
                (epoch, Arc::unwrap_or_clone(assignment.unwrap_or_default()))
            }
            other => panic!("a heartbeat got {other:?}"),
        }
    }

    /// Whether a coordinator that takes over now still has the group after its first expiry check.
    pub fn is_kept_until(&self, now_ms: Millis) -> bool {
        let mut next = loaded(&self.log, config(), 0, &self.image);
        next.tick(at(now_ms), &self.image);
        !next.groups.is_empty()
    }
}
