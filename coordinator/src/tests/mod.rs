mod assignors;
mod classic_client;
mod consumer_client;
mod consumers;
mod fixture;
mod jobs;
mod limits;
mod links;
mod migration;
mod patterns;
mod pieces;
mod records;
mod seeded;
mod shares;

use std::sync::Arc;

use penstock_config::{GroupConfig, NodeConfig};
use penstock_core::metadata::{Image, Topic};
use penstock_core::{Millis, Now, TopicId, Uuid};

use crate::{Coordinator, Memory, Partitions, Record};

const SESSION_MS: Millis = 6000;
const REBALANCE_MS: Millis = 4000;
const HEARTBEAT_MS: Millis = 500;

fn config() -> GroupConfig {
    config_with_session(SESSION_MS)
}

fn config_with_session(session_ms: Millis) -> GroupConfig {
    let pairs = [
        ("group.initial.rebalance.delay.ms", "300"),
        ("group.consumer.session.timeout.ms", &session_ms.to_string()),
        ("group.consumer.heartbeat.interval.ms", &HEARTBEAT_MS.to_string()),
    ];
    NodeConfig::from_pairs(&pairs).unwrap().groups
}

fn at(ms: Millis) -> Now {
    Now { steady_ms: ms, wall_ms: ms as i64 }
}

fn topic_id(number: u8) -> TopicId {
    TopicId(Uuid([number; 16]))
}

/// Creates or resizes the topic `t<number>`.
fn set_topic(image: &mut Image, number: u8, partitions: usize) {
    let (id, name): (_, Arc<str>) = (topic_id(number), format!("t{number}").into());
    let partitions = (0..partitions).map(|_| Arc::default()).collect();
    image.names.insert(name.clone(), id);
    image.topics.insert(id, Arc::new(Topic { id, name, overrides: Arc::default(), partitions }));
    image.index += 1;
}

fn partitions_of(image: &Image, is_wanted: impl Fn(&str) -> bool) -> Partitions {
    let topics = image.topics.values().filter(|topic| is_wanted(&topic.name));
    topics.flat_map(|topic| topic.iter().map(|(id, _)| id)).collect()
}

fn loaded(log: &[Record], config: GroupConfig, now_ms: Millis, image: &Image) -> Coordinator {
    loaded_into(&Memory::default(), log, config, now_ms, image)
}

fn loaded_into(
    memory: &Memory,
    log: &[Record],
    config: GroupConfig,
    now_ms: Millis,
    image: &Image,
) -> Coordinator {
    let mut coordinator = Coordinator::new(config, memory, now_ms);
    log.iter().for_each(|record| coordinator.replay(&record.key, record.value.as_deref()).unwrap());
    coordinator.start(at(now_ms), image);
    coordinator
}
