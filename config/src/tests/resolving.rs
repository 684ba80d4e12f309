//! Tests topic settings, dynamic configuration and what DescribeConfigs shows.

use penstock_core::{Codec, ErrorCode, NodeId};

use super::*;

fn named(described: Vec<Described>, name: &str) -> Described {
    described.into_iter().find(|setting| setting.name == name).unwrap()
}

#[test]
fn a_topic_has_kafkas_defaults() {
    let config = TopicConfig::default();
    assert_eq!((config.segment_bytes, config.segment_ms), (1 << 30, 604_800_000));
    assert_eq!((config.retention_ms, config.retention_bytes), (Some(604_800_000), None));
    assert_eq!((config.flush_messages, config.flush_ms), (i64::MAX, i64::MAX));
    assert_eq!((config.batch.max_message_bytes, config.batch.compression), (1_048_588, None));
    assert!(config.delete && !config.compact);
}

#[test]
fn a_topics_values_are_typed() {
    let set = overrides(&[
        ("compression.type", "uncompressed"),
        ("cleanup.policy", "compact, delete"),
        ("unclean.leader.election.enable", " TRUE "),
        ("message.timestamp.difference.max.ms", "5"),
        ("message.timestamp.after.max.ms", "7"),
        ("leader.replication.throttled.replicas", "1:2,0:3"),
        ("follower.replication.throttled.replicas", "*"),
    ]);
    assert_eq!(validate_topic_overrides(&set), Ok(()));
    assert!(overrides_without_effect(Resource::Topic, &set).is_empty());
    let idle = Overrides::from([("compression.lz4.level".into(), "3".into())]);
    assert_eq!(overrides_without_effect(Resource::Topic, &idle), ["compression.lz4.level"]);
    let file = &NodeConfig::from_pairs(&[("log.retention.hours", "-1")]).unwrap();
    let config = Layers { node: &Overrides::new(), cluster: &Overrides::new(), file: file.file() }
        .topic(&set);
    assert_eq!((config.batch.compression, config.retention_ms), (Some(Codec::None), None));
    assert!(config.compact && config.delete);
    assert_eq!((config.batch.timestamp_before_max_ms, config.batch.timestamp_after_max_ms), (5, 7));
    assert!(config.leader_throttled_replicas.contains(0, NodeId(3)));
    assert!(!config.leader_throttled_replicas.contains(0, NodeId(2)));
    assert!(config.follower_throttled_replicas.contains(9, NodeId(9)));
}

#[test]
fn the_nearest_layer_wins_and_the_others_are_its_synonyms() {
    let file = &NodeConfig::from_pairs(&[("log.roll.hours", "2")]).unwrap();
    let (none, topic) = (&Overrides::new(), &overrides(&[("segment.ms", "1")]));
    let (node, cluster) =
        (&overrides(&[("log.roll.ms", "2")]), &overrides(&[("log.roll.ms", "3")]));
    for (topic, node, cluster, value, source, synonyms) in [
        (topic, node, cluster, 1, Source::Topic, 5),
        (none, node, cluster, 2, Source::DynamicBroker, 4),
        (none, none, cluster, 3, Source::DynamicDefault, 3),
        (none, none, none, 7_200_000, Source::File, 2),
    ] {
        let layers = Layers { node, cluster, file: file.file() };
        assert_eq!(layers.topic(topic).segment_ms, value);
        let shown = named(layers.describe_topic(topic), "segment.ms");
        assert_eq!((shown.value, shown.source), (Some(value.to_string()), source));
        assert_eq!(shown.synonyms.len(), synonyms);
        let last = shown.synonyms.last().unwrap();
        assert_eq!((last.name, last.value.as_deref()), ("log.roll.hours", Some("168")));
    }
}

#[test]
fn a_broker_shows_its_version_and_dynamic_values_and_hides_secrets() {
    let pairs = [("ssl.key.password", "hush"), ("inter.broker.protocol.version", "2.8")];
    let file = &NodeConfig::from_pairs(&pairs).unwrap();
    let cluster = &overrides(&[("leader.replication.throttled.rate", "1000")]);
    let layers =
        Layers { node: &overrides(&[("max.connections", "5")]), cluster, file: file.file() };
    let version = named(layers.describe_broker(), "inter.broker.protocol.version");
    assert_eq!((version.value.as_deref(), version.read_only), (Some("3.9-IV0"), true));
    let secret = named(layers.describe_broker(), "ssl.key.password");
    assert!(secret.sensitive && secret.value.is_none() && secret.source == Source::File);
    assert!(!format!("{file:?} {secret:?}").contains("hush"));
    assert_eq!(layers.describe_cluster().len(), 1);
    let dynamic = layers.dynamic();
    assert_eq!(
        (dynamic.leader_throttled_rate, dynamic.follower_throttled_rate),
        (Some(1000), None)
    );
    assert_eq!(dynamic.max_connections, 5);
}

#[test]
fn a_bad_topic_setting_is_refused_with_what_is_allowed() {
    for (key, value, words) in [
        ("segment.bytes", "1", "segment.bytes cannot be \"1\": it must be a whole number from 14"),
        ("cleanup.policy", "compact,purge", "any of delete, compact"),
        ("min.cleanable.dirty.ratio", "NaN", "from 0 to 1"),
        ("leader.replication.throttled.replicas", "1", "PARTITION:BROKER"),
        ("retension.ms", "1", "did you mean retention.ms?"),
        ("message.max.bytes", "1", "did you mean max.message.bytes?"),
    ] {
        let error = validate_topic_overrides(&overrides(&[(key, value)])).unwrap_err();
        assert_eq!(error.code, ErrorCode::InvalidConfig);
        assert_says(&error.message, words);
    }
}

#[test]
fn only_some_broker_settings_are_dynamic() {
    for (key, cluster_wide, allowed) in [
        ("log.retention.ms", false, true),
        ("log.retention.hours", true, false),
        ("min.insync.replicas", true, true),
        ("min.insync.replicas", false, false),
        ("follower.replication.throttled.rate", false, true),
        ("node.id", false, false),
        ("num.io.threads", true, false),
    ] {
        let outcome = validate_broker_overrides(&overrides(&[(key, "2")]), cluster_wide);
        assert_eq!(outcome.is_ok(), allowed, "{key}");
    }
}

#[test]
fn operations_set_delete_and_edit_lists() {
    use AlterOp::{Append, Delete, Set, Subtract};
    let current = overrides(&[("flush.ms", "1")]);
    for (key, operation, operand, expected) in [
        ("flush.ms", Set, Some("2"), Ok(Some("2"))),
        ("flush.ms", Delete, None, Ok(None)),
        ("cleanup.policy", Append, Some("compact,delete"), Ok(Some("delete,compact"))),
        ("cleanup.policy", Subtract, Some("delete"), Ok(Some(""))),
        ("flush.ms", Append, Some("2"), Err(ErrorCode::InvalidConfig)),
        ("flush.ms", Set, None, Err(ErrorCode::InvalidRequest)),
    ] {
        let altered = alter_overrides(Resource::Topic, &current, [(key, operation, operand)]);
        let value = altered.as_ref().map(|altered| altered.get(key).map(String::as_str));
        assert_eq!(value.map_err(|error| error.code), expected);
    }
    assert!(alter_overrides(Resource::Topic, &current, [("flush.ms", Delete, None); 2]).is_err());
}
