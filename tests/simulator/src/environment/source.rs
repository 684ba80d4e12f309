//! The source of a cluster link: one topic and one group, on brokers that fail and change leaders.
//!
//! Each batch has a serial number as its timestamp, by which [`Lineage`] knows it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;
use penstock_core::access::Acl;
use penstock_core::batch::{Batch, BatchBuilder, Marker};
use penstock_core::link_messages::SourceRead;
use penstock_core::metadata::LinkSource;
use penstock_core::{Codec, Endpoint, LeaderEpoch, NodeId, Offset, ProducerId, TopicId, Uuid};
use penstock_link::{
    Connector, Fetch, FetchPartition, Fetched, Group, NamedPartition, Promotion, Result, Setting,
    Source, SourceMetadata, SourceTopic,
};

use crate::check::lineage::Lineage;
use crate::plan::{LINKED_GROUP, LINKED_TOPIC, Mishap, Plan, pick};

pub const SOURCE_CLUSTER: &str = "source";
const PRODUCERS: i64 = 3;
const BROKERS: [NodeId; 2] = [NodeId(0), NodeId(1)];

#[derive(Clone, Default)]
pub struct SimulatedSource(Arc<Mutex<SourceState>>);

#[derive(Default)]
pub struct SourceState {
    pub logs: Vec<SourceLog>,
    pub lineage: Lineage,
    pub promotion: Option<Promotion>,
    settings: Vec<Setting>,
    /// Whether the source reads a fetch's last epoch, as Kafka does from 2.7 on.
    checks_epochs: bool,
    is_down: bool,
    /// Draws each request's faults, while there are any.
    faults: Option<Rng>,
}

#[derive(Default)]
pub struct SourceLog {
    /// The batches, with those that have been deleted.
    pub batches: Vec<Batch>,
    pub start: Offset,
    pub end: Offset,
    pub committed: Option<Offset>,
    pub had_mishap: bool,
    leader: Option<NodeId>,
    epoch: LeaderEpoch,
}

impl SourceLog {
    fn last_stable(&self) -> Offset {
        let mut open = BTreeMap::new();
        for header in self.batches.iter().map(|it| it.header).filter(|it| it.is_transactional()) {
            match header.producer().map(|it| it.0) {
                producer if header.is_control() => drop(open.remove(&producer)),
                producer => drop(open.entry(producer).or_insert(header.base_offset())),
            }
        }
        open.into_values().min().unwrap_or(self.end).max(self.start)
    }

    fn append(&mut self, mut batch: Batch, lineage: &mut Lineage) {
        batch.header.assign(self.end, self.epoch);
        lineage.add(&batch, self.batches.last());
        self.end = batch.header.next_offset();
        self.batches.push(batch);
    }

    fn end_transaction(&mut self, producer: i64, commits: bool, lineage: &mut Lineage) {
        let producer = ProducerId(producer);
        let marker = Marker { producer, epoch: 0, commits, coordinator_epoch: 0, serial: None };
        self.append(marker.batch(lineage.next_serial()), lineage);
    }

    fn write(&mut self, lineage: &mut Lineage, rng: &mut Rng) {
        let (producer, sequence) = (rng.i64(0..PRODUCERS), rng.i32(0..1000));
        let builder = match rng.u8(..6) {
            0..2 => return self.end_transaction(producer, rng.bool(), lineage),
            2 => BatchBuilder::transactional(ProducerId(producer), 0, sequence),
            3 => BatchBuilder::idempotent(ProducerId(PRODUCERS), 0, sequence),
            _ => BatchBuilder::default(),
        };
        let serial = lineage.next_serial();
        let add = |builder: BatchBuilder, _| builder.record(serial, None, Some(b"value"));
        self.append((0..rng.u8(1..4)).fold(builder, add).build(Codec::None), lineage);
    }

    fn elect(&mut self, leader: Option<NodeId>) {
        (self.leader, self.epoch) = (leader, LeaderEpoch(self.epoch.0 + 1));
    }

    fn cut(&mut self, kept: usize) {
        self.end = self.batches.get(kept).map_or(self.end, |it| it.header.base_offset());
        self.batches.truncate(kept);
    }

    fn suffer(&mut self, mishap: Mishap, lineage: &mut Lineage, rng: &mut Rng) {
        let live = self.batches.partition_point(|it| it.header.base_offset() < self.start);
        let any = rng.usize(live..=self.batches.len());
        self.had_mishap = true;
        match mishap {
            Mishap::Nothing => {}
            Mishap::Truncation => {
                self.cut(any.max(self.batches.len().saturating_sub(6)));
                self.elect(self.leader);
            }
            Mishap::Deletion => self.start = Offset(rng.i64(self.start.0..=self.last_stable().0)),
            Mishap::Compaction => {
                let is_inner = any + 1 < self.batches.len();
                if is_inner && !self.batches[any].header.is_transactional() {
                    lineage.compact(&self.batches.remove(any));
                }
                self.end = self.end + pick(rng, &[1, 100, 3 << 30]);
                self.write(lineage, rng);
            }
        }
    }

    fn fetch(&self, broker: NodeId, asked: &FetchPartition, count: usize) -> Result<Fetched> {
        let later = self.batches.iter().find(|it| it.header.leader_epoch() > asked.last_epoch);
        let epoch_end = later.map_or(self.end, |it| it.header.base_offset());
        if (self.leader, self.epoch) != (Some(broker), asked.leader_epoch) {
            return Err("the broker does not lead in that epoch".into());
        } else if asked.last_epoch != LeaderEpoch::NONE && epoch_end < asked.offset {
            return Ok(Fetched::Diverged(epoch_end));
        } else if !(self.start..=self.end).contains(&asked.offset) {
            return Ok(Fetched::OutOfRange(self.start));
        }
        let batches = self.batches.iter().filter(|it| it.header.next_offset() > asked.offset);
        Ok(Fetched::Records(SourceRead {
            log_start: self.start,
            high_watermark: self.end,
            last_stable: self.last_stable(),
            records: batches.take(count).flat_map(Batch::to_vec).collect(),
            aborted: Vec::new(),
        }))
    }
}

impl SourceState {
    /// Draws what happens next. Once the faults are over, nothing changes any more.
    pub fn step(&mut self, plan: &Plan, are_faults_over: bool, rng: &mut Rng) {
        let Some(mishap) = plan.source_mishap else { return };
        self.is_down = !are_faults_over && rng.u8(..16) < if self.is_down { 12 } else { 1 };
        self.faults = (!are_faults_over).then(|| rng.fork());
        if self.logs.is_empty() {
            let segments = ("segment.bytes", plan.segment_bytes.to_string());
            let all = [segments, ("retention.ms", "-1".into())].into_iter().chain(plan.tiering());
            let setting =
                |(name, value)| Setting { name: String::from(name), value, is_override: true };
            (self.settings, self.checks_epochs) = (all.map(setting).collect(), rng.bool());
        }
        if self.logs.is_empty() || (!are_faults_over && self.logs.len() < 3 && rng.u8(..30) == 0) {
            let start = Offset(pick(rng, &[0, 0, 17, 5 << 32]));
            self.logs.push(SourceLog {
                start,
                end: start,
                epoch: LeaderEpoch(0),
                ..SourceLog::default()
            });
        }
        for log in &mut self.logs {
            match rng.u8(..60) {
                _ if log.leader.is_none() => log.elect(Some(pick(rng, &BROKERS))),
                _ if are_faults_over => {}
                0..3 => log.elect(None),
                3..5 => log.suffer(mishap, &mut self.lineage, rng),
                5..10 => log.committed = Some(Offset(rng.i64(0..=log.end.0 + 3))),
                _ => (0..rng.u8(..3)).for_each(|_| log.write(&mut self.lineage, rng)),
            }
        }
    }

    /// Makes a partition what a standby's would be that had copied `batches`, and been promoted at `end`.
    pub fn take_over(&mut self, index: usize, batches: Vec<Batch>, end: Offset) {
        let (log, lineage) = (&mut self.logs[index], &mut self.lineage);
        log.elect(log.leader);
        log.batches.clear();
        for batch in batches {
            log.end = batch.header.base_offset();
            log.append(batch, lineage);
        }
        log.end = end;
        (0..PRODUCERS).for_each(|producer| log.end_transaction(producer, false, lineage));
    }

    fn is_unlucky(&mut self) -> bool {
        self.faults.as_mut().is_some_and(|rng| rng.u8(..25) == 0)
    }

    fn fetch(&mut self, broker: NodeId, asked: &FetchPartition) -> Result<Fetched> {
        let last_epoch = if self.checks_epochs { asked.last_epoch } else { LeaderEpoch::NONE };
        let count = self.faults.as_mut().map_or(20, |rng| pick(rng, &[0, 1, 2, 20, 20]));
        let asked = FetchPartition { last_epoch, ..asked.clone() };
        let mut fetched = self.logs[asked.index as usize].fetch(broker, &asked, count)?;
        if let Fetched::Records(read) = &mut fetched {
            let mut bytes = read.records.to_vec();
            bytes.last_mut().filter(|_| self.is_unlucky()).into_iter().for_each(|it| *it ^= 1);
            bytes.truncate(bytes.len().saturating_sub(if self.is_unlucky() { 9 } else { 0 }));
            read.records = bytes.into();
        }
        Ok(fetched)
    }
}

impl SimulatedSource {
    pub fn state(&self) -> MutexGuard<'_, SourceState> {
        self.0.lock().expect("a panic ends the run")
    }

    fn reach(&self) -> Result<MutexGuard<'_, SourceState>> {
        let mut state = self.state();
        if state.is_down || state.is_unlucky() { Err("no answer".into()) } else { Ok(state) }
    }
}

impl Connector for SimulatedSource {
    fn connect(&self, _: &LinkSource) -> Result<Box<dyn Source>> {
        self.reach().map(|_| Box::new(self.clone()) as _)
    }
}

impl Source for SimulatedSource {
    fn metadata(&mut self, _: Option<&[&str]>) -> Result<SourceMetadata> {
        let leaders = self.reach()?.logs.iter().map(|log| (log.leader, log.epoch)).collect();
        let topic = SourceTopic { id: Some(TopicId(Uuid([7; 16]))), is_internal: false, leaders };
        let topics = [(LINKED_TOPIC.into(), Ok(topic))].into();
        let brokers =
            BROKERS.map(|id| (id, Endpoint { host: "source".into(), port: id.0 as u16 })).into();
        Ok(SourceMetadata { cluster_id: SOURCE_CLUSTER.into(), brokers, topics })
    }

    fn fetch(&mut self, broker: NodeId, fetch: &Fetch) -> Result<Vec<Result<Fetched>>> {
        let mut state = self.reach()?;
        Ok(fetch.partitions.iter().map(|asked| state.fetch(broker, asked)).collect())
    }

    fn ends(&mut self, _: NodeId, of: &[NamedPartition]) -> Result<Vec<Result<Offset>>> {
        let state = self.reach()?;
        Ok(of.iter().map(|it| Ok(state.logs[it.1 as usize].end)).collect())
    }

    fn settings(&mut self, _: &[&str]) -> Result<BTreeMap<String, Result<Vec<Setting>>>> {
        Ok([(LINKED_TOPIC.into(), Ok(self.reach()?.settings.clone()))].into())
    }

    fn groups(&mut self, broker: NodeId, _: &dyn Fn(&str) -> bool) -> Result<Vec<Group>> {
        let state = self.reach()?;
        let offsets = (0..).zip(&state.logs).filter_map(|(index, log)| {
            Some(((LINKED_TOPIC.into(), index), log.committed?, String::new()))
        });
        let group = Group { id: LINKED_GROUP.into(), offsets: Some(Ok(offsets.collect())) };
        Ok(Vec::from_iter((broker == BROKERS[0]).then_some(group)))
    }

    fn acls(&mut self) -> Result<(Vec<Acl>, usize)> {
        Err("the source has no authorizer".into())
    }

    fn promotions(&mut self) -> Result<BTreeMap<String, Promotion>> {
        Ok(self.reach()?.promotion.iter().map(|it| (LINKED_TOPIC.into(), it.clone())).collect())
    }
}
