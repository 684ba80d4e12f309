//! Which of a source topic's settings its copy gets.

use penstock_config::{
    REMOTE_STORAGE, Resource, is_set, overrides_without_effect, validate_topic_overrides,
};
use penstock_core::metadata::Overrides;
use penstock_link::Setting;

/// The settings that decide which records a topic keeps and takes. They carry over even if the source's
/// topic only inherits them, since another default here could delete what was just copied.
const INHERITED: [&str; 8] = [
    "cleanup.policy",
    "compression.type",
    "delete.retention.ms",
    "max.message.bytes",
    "message.timestamp.type",
    "min.compaction.lag.ms",
    "retention.bytes",
    "retention.ms",
];

/// Returns the copy's settings, and for each that cannot carry over, its name and the reason.
pub(super) fn carry(
    source: &[Setting],
    defaults: &Overrides,
    has_bucket: bool,
) -> (Overrides, Vec<(String, String)>) {
    let (mut carried, mut left) = (Overrides::new(), Vec::new());
    for Setting { name, value, is_override } in source {
        if !is_override && (!INHERITED.contains(&&**name) || defaults.get(name) == Some(value)) {
            continue;
        }
        let one = Overrides::from([(name.clone(), value.clone())]);
        let reason = match validate_topic_overrides(&one) {
            Err(error) => error.message,
            _ if name.ends_with(".throttled.replicas") => "it names the source's brokers".into(),
            _ if is_set(&one, REMOTE_STORAGE) && !has_bucket => {
                "this cluster has no tiered storage".into()
            }
            _ if !overrides_without_effect(Resource::Topic, &one).is_empty() => {
                "it has no effect in Penstock".into()
            }
            _ => {
                carried.extend(one);
                continue;
            }
        };
        left.push((name.clone(), reason));
    }
    (carried, left)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_gets_the_overrides_that_work_and_the_inherited_values_that_keep_records() {
        let source = [
            ("retention.ms", "-1", false),
            ("retention.bytes", "-1", false),
            ("segment.bytes", "5000", false),
            ("segment.ms", "5000", true),
            ("confluent.tier.enable", "true", true),
            ("preallocate", "true", true),
            ("remote.storage.enable", "true", true),
            ("leader.replication.throttled.replicas", "0:1", true),
        ];
        let source = source.map(|(name, value, is_override)| Setting {
            name: name.into(),
            value: value.into(),
            is_override,
        });
        let defaults = [("retention.ms", "604800000"), ("retention.bytes", "-1")];
        let defaults = defaults.map(|(name, value)| (name.into(), value.into())).into();
        let (carried, left) = carry(&source, &defaults, false);
        assert!(carried.keys().eq(["retention.ms", "segment.ms"]), "{carried:?}");
        assert!(left.iter().map(|it| &it.0).eq(source[4..].iter().map(|it| &it.name)), "{left:?}");
        assert!(carry(&source, &defaults, true).0.contains_key(REMOTE_STORAGE));
    }
}
