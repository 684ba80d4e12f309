//! Members join, leave, crash and lose messages, topics grow, and the coordinator fails over. No
//! partition may ever have two owners, and the group must become stable once the faults end.
//!
//! A member owns a partition from when it receives the assignment until it revokes the partition. A
//! member revokes no later than the coordinator could have removed it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use penstock_config::GroupConfig;
use penstock_core::metadata::{FeatureLevel, Image};
use penstock_core::{ErrorCode, Millis};

use super::classic_client::ClassicClient;
use super::consumer_client::ConsumerClient;
use super::*;
use crate::{Description, Job, Reply, Request, Response, Token, api_error};

const STEP_MS: Millis = 50;
const FAULTS_END_MS: Millis = 60_000;
const STABLE_BY_MS: Millis = FAULTS_END_MS + 6 * SESSION_MS;
const SEEDS: u64 = 150;

/// One consumer's side of a group protocol, with one request in flight at a time.
pub(super) trait Client {
    fn start(instance: Option<String>, rng: &mut fastrand::Rng) -> Self
    where
        Self: Sized;
    fn request(&mut self, topics: &BTreeSet<String>, image: &Image) -> Request;
    /// Handles a reply, and returns whether it confirms that the client was a member when it asked.
    fn on_reply(&mut self, reply: Reply, rng: &mut fastrand::Rng) -> bool;
    fn leave_request(&self) -> Request;
    fn owned(&self) -> &Partitions;
    fn lose_all(&mut self);
}

type Start = fn(Option<String>, &mut fastrand::Rng) -> Box<dyn Client>;

const fn start<C: Client + 'static>() -> Start {
    |instance, rng| Box::new(C::start(instance, rng))
}

const EAGER: Start = start::<ClassicClient<false>>();
const COOPERATIVE: Start = start::<ClassicClient<true>>();
const CONSUMER: Start = start::<ConsumerClient>();

struct Process {
    client: Box<dyn Client>,
    topics: BTreeSet<String>,
    /// The token of the request in flight, and when the request was sent.
    asked: Option<(Token, Millis)>,
    next_ms: Millis,
    lease_ms: Millis,
}

struct World {
    /// The kinds of client, of which each new process is one.
    clients: &'static [Start],
    rng: fastrand::Rng,
    now_ms: Millis,
    config: GroupConfig,
    image: Image,
    coordinator: Coordinator,
    /// How much of a target assignment the coordinator computes before it makes a job of it.
    inline_work: usize,
    /// The job that a worker thread has.
    job: Option<Box<Job>>,
    log: Vec<Record>,
    committed: usize,
    /// The held replies, each with how much of the log must commit before it is sent.
    replies: VecDeque<(usize, Token, Reply)>,
    unanswered: BTreeSet<Token>,
    last_token: Token,
    processes: BTreeMap<usize, Process>,
}

impl World {
    fn new(seed: u64, clients: &'static [Start], config: &GroupConfig) -> Self {
        let (mut rng, mut image) = (fastrand::Rng::with_seed(seed), Image::default());
        let is_at_level_1 = clients.len() == 1 && seed.is_multiple_of(4);
        image.level = if is_at_level_1 { FeatureLevel::V1 } else { FeatureLevel::V2 };
        (0..3).for_each(|number| set_topic(&mut image, number, rng.usize(1..8)));
        let mut coordinator = loaded(&[], config.clone(), 0, &image);
        let inline_work = [coordinator.inline_work, 30, 0][seed as usize % 3];
        coordinator.inline_work = inline_work;
        let (log, replies, unanswered, processes) = Default::default();
        Self {
            clients,
            rng,
            now_ms: 0,
            config: config.clone(),
            image,
            coordinator,
            inline_work,
            job: None,
            log,
            committed: 0,
            replies,
            unanswered,
            last_token: 0,
            processes,
        }
    }

    fn is_unlucky(&mut self, one_in: usize) -> bool {
        self.now_ms < FAULTS_END_MS && self.rng.usize(..one_in) == 0
    }

    fn send(&mut self, request: Request) -> Token {
        self.last_token += 1;
        if !self.is_unlucky(30) {
            self.unanswered.insert(self.last_token);
            self.coordinator.handle(self.last_token, "g", request, at(self.now_ms), &self.image);
            self.collect();
        }
        self.last_token
    }

    fn collect(&mut self) {
        let effects = self.coordinator.take_effects();
        self.log.extend(effects.records);
        for (token, reply) in effects.replies {
            assert!(self.unanswered.remove(&token), "a request is answered once");
            self.replies.push_back((self.log.len(), token, reply));
        }
    }

    /// Starts a new coordinator from a log that may be compacted and may lack uncommitted records.
    fn fail_over(&mut self) {
        self.log.truncate(self.rng.usize(self.committed..=self.log.len()));
        let (mut seen, clean_end) = (BTreeSet::new(), self.rng.usize(..=self.log.len()));
        let dirty = self.log.split_off(clean_end);
        self.log.reverse();
        self.log.retain(|record| seen.insert(record.key.clone()) && record.value.is_some());
        self.log.reverse();
        self.log.extend(dirty);
        self.committed = self.log.len();
        self.coordinator = loaded(&self.log, self.config.clone(), self.now_ms, &self.image);
        (self.coordinator.inline_work, self.job) = (self.inline_work, None);
        let held = std::mem::take(&mut self.unanswered)
            .into_iter()
            .chain(self.replies.drain(..).map(|reply| reply.1));
        self.replies =
            held.map(|token| (0, token, Err(api_error(ErrorCode::NotCoordinator)))).collect();
    }

    fn some_topics(&mut self) -> BTreeSet<String> {
        (0..4).filter(|_| self.rng.usize(..4) > 0).map(|number| format!("t{number}")).collect()
    }

    fn disturb(&mut self) {
        let place = self.rng.usize(..6);
        if !self.processes.contains_key(&place) && self.is_unlucky(15) {
            let start = self.clients[self.rng.usize(..self.clients.len())];
            let client = start((place < 2).then(|| format!("static-{place}")), &mut self.rng);
            let process = Process {
                client,
                topics: self.some_topics(),
                asked: None,
                next_ms: 0,
                lease_ms: 0,
            };
            self.processes.insert(place, process);
        }
        if self.is_unlucky(80)
            && let Some(process) = self.processes.remove(&place)
            && self.rng.bool()
        {
            self.send(process.client.leave_request());
        }
        if self.is_unlucky(150) {
            let (topics, pause_ms) = (self.some_topics(), self.rng.u64(..2 * SESSION_MS));
            match self.processes.get_mut(&place) {
                Some(process) if self.rng.bool() => process.topics = topics,
                Some(process) => process.next_ms = self.now_ms + pause_ms,
                None => {}
            }
        }
        if self.is_unlucky(300) {
            let number = self.rng.u8(..4);
            let size =
                self.image.topics.get(&topic_id(number)).map_or(0, |topic| topic.partitions.len());
            set_topic(&mut self.image, number, size + 1);
        }
        if self.is_unlucky(if self.committed < self.log.len() { 15 } else { 200 }) {
            self.fail_over();
        }
    }

    fn deliver(&mut self, token: Token, reply: Reply) {
        let mut all = self.processes.values_mut();
        let Some(process) = all.find(|process| process.asked.is_some_and(|asked| asked.0 == token))
        else {
            return;
        };
        let (_, sent_ms) = process.asked.take().unwrap();
        let is_hurried =
            !matches!(reply, Ok(Response::Done | Response::ConsumerGroupHeartbeat { .. }));
        if process.client.on_reply(reply, &mut self.rng) {
            process.lease_ms = sent_ms + REBALANCE_MS;
        }
        process.next_ms =
            process.next_ms.max(self.now_ms + if is_hurried { 0 } else { HEARTBEAT_MS });
    }

    fn step(&mut self) {
        self.now_ms += STEP_MS;
        self.disturb();
        if self.coordinator.next_deadline() <= self.now_ms {
            self.coordinator.tick(at(self.now_ms), &self.image);
            self.collect();
        }
        if self.rng.usize(..4) == 0
            && let Some(mut job) = self.job.take()
        {
            job.run();
            self.coordinator.job_returned(job, at(self.now_ms), &self.image);
            self.collect();
        }
        self.job = self.job.take().or_else(|| self.coordinator.take_job());
        for place in self.processes.keys().copied().collect::<Vec<_>>() {
            let process = self.processes.get_mut(&place).unwrap();
            if let Some((token, _)) =
                process.asked.filter(|asked| asked.1 + REBALANCE_MS + 1000 < self.now_ms)
            {
                self.deliver(token, Err(api_error(ErrorCode::RequestTimedOut)));
            } else if process.asked.is_none() && process.next_ms <= self.now_ms {
                let request = process.client.request(&process.topics, &self.image);
                let asked = Some((self.send(request), self.now_ms));
                self.processes.get_mut(&place).unwrap().asked = asked;
            }
        }
        if !self.is_unlucky(2) {
            self.committed = self.log.len();
        }
        while let Some((_, token, reply)) =
            self.replies.pop_front_if(|reply| reply.0 <= self.committed)
        {
            if !self.is_unlucky(30) {
                self.deliver(token, reply);
            }
        }
        for process in self.processes.values_mut() {
            if process.lease_ms <= self.now_ms && !process.client.owned().is_empty() {
                process.client.lose_all();
            }
        }
    }

    fn all_owned(&self) -> Result<Partitions, String> {
        let mut all = Partitions::new();
        let mut owned = self.processes.values().flat_map(|process| process.client.owned());
        match owned.find(|id| !all.insert(**id)) {
            Some(id) => Err(format!("{id:?} has two owners at {} ms", self.now_ms)),
            None => Ok(all),
        }
    }

    fn run_until(&mut self, end_ms: Millis) -> Result<(), String> {
        while self.now_ms < end_ms {
            self.step();
            self.all_owned()?;
        }
        Ok(())
    }

    fn describe(&mut self) -> Option<Description> {
        self.coordinator.handle(0, "g", Request::Describe, at(self.now_ms), &self.image);
        match self.coordinator.take_effects().replies.pop()?.1 {
            Ok(Response::Described(group)) => Some(group),
            _ => None,
        }
    }

    fn run(&mut self) -> Result<(), String> {
        self.run_until(STABLE_BY_MS)?;
        let wanted = partitions_of(&self.image, |name| {
            self.processes.values().any(|one| one.topics.contains(name))
        });
        let group = self.describe();
        let state = if self.processes.is_empty() { "Empty" } else { "Stable" };
        let has_converged = group.as_ref().is_none_or(|group| {
            (group.listing.state, group.members.len()) == (state, self.processes.len())
        });
        if !has_converged || self.all_owned()? != wanted {
            return Err(format!("the group is not stable: {:?}", group.map(|group| group.listing)));
        }
        self.fail_over();
        self.run_until(STABLE_BY_MS + 2 * SESSION_MS)?;
        let is_undisturbed = self.describe() == group && self.all_owned()? == wanted;
        if is_undisturbed { Ok(()) } else { Err("a failover disturbed a stable group".into()) }
    }
}

/// Runs every seed, and yields the failures. `GROUP_SEEDS` sets the number of seeds.
fn failures(clients: &'static [Start], config: &GroupConfig) -> impl Iterator<Item = String> {
    let seeds = std::env::var("GROUP_SEEDS").map_or(SEEDS, |text| text.parse().unwrap());
    (0..seeds).filter_map(move |seed| {
        Some(format!("seed {seed}: {}", World::new(seed, clients, config).run().err()?))
    })
}

fn check(clients: &'static [Start], config: GroupConfig) {
    assert_eq!(failures(clients, &config).take(5).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn eager_classic_groups_never_share_a_partition_and_converge() {
    check(&[EAGER], config());
}

#[test]
fn cooperative_classic_groups_never_share_a_partition_and_converge() {
    check(&[COOPERATIVE], config());
}

#[test]
fn groups_on_the_consumer_protocol_never_share_a_partition_and_converge() {
    check(&[CONSUMER], config());
}

#[test]
fn groups_that_mix_and_change_protocols_never_share_a_partition_and_converge() {
    check(&[EAGER, COOPERATIVE, COOPERATIVE, CONSUMER], config());
}

#[test]
fn mixed_groups_that_may_not_downgrade_never_share_a_partition_and_converge() {
    check(&[EAGER, COOPERATIVE, CONSUMER], GroupConfig { allows_downgrade: false, ..config() });
}

#[test]
fn a_coordinator_that_removes_members_before_their_lease_ends_is_caught() {
    let hasty = config_with_session(REBALANCE_MS / 4);
    assert!(failures(&[CONSUMER], &hasty).any(|failure| failure.contains("two owners")));
}
