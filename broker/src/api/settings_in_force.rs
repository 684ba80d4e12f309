//! Describes settings as they are in force. This node's file does not decide the cluster-wide ones:
//! the metadata log does, and some of their defaults depend on the cluster or the topic.

use penstock_config::{
    CLUSTER_WIDE, ClusterConfig, Described, Layers, NodeConfig, REPLICATION_FACTORS, Source,
    default_replication_factor,
};
use penstock_core::metadata::{FeatureLevel, Image, MIN_ISR, Overrides, default_min_isr};

use super::Snapshot;
use crate::view::layers;

pub(super) fn of_topic(
    overrides: &Overrides,
    factor: usize,
    snapshot: &Snapshot,
) -> Vec<Described> {
    describe(snapshot, factor, |layers| layers.describe_topic(overrides))
}

/// An unset `min.insync.replicas` is shown as a topic of the default replication factor gets it.
pub(super) fn of_broker(snapshot: &Snapshot) -> Vec<Described> {
    let image = &snapshot.view.image;
    let factor = ClusterConfig::read(&image.file_settings).replication_factor("");
    let factor = factor.unwrap_or(default_replication_factor(image.brokers.len()));
    describe(snapshot, factor, |layers| layers.describe_broker())
}

fn describe(
    snapshot: &Snapshot,
    factor: usize,
    list: impl Fn(Layers) -> Vec<Described>,
) -> Vec<Described> {
    let (image, config) = (&snapshot.view.image, &snapshot.node.config);
    let file = file_in_force(image, config);
    let mut described = list(Layers { file: &file, ..layers(image, config) });
    for setting in &mut described {
        let default = match &*setting.name {
            MIN_ISR if image.level == FeatureLevel::V1 => 1,
            MIN_ISR => default_min_isr(factor),
            name if REPLICATION_FACTORS.contains(&name) => {
                default_replication_factor(image.brokers.len())
            }
            _ => continue,
        };
        let shown = Some(default.to_string());
        let synonyms = setting.synonyms.iter_mut().filter(|it| it.source == Source::Default);
        synonyms.for_each(|synonym| synonym.value.clone_from(&shown));
        if setting.source == Source::Default {
            setting.value = shown;
        }
    }
    described
}

/// This node's file, overridden by the metadata's cluster-wide settings. At level 1 the metadata
/// has only `min.insync.replicas`.
fn file_in_force(image: &Image, config: &NodeConfig) -> Overrides {
    let mut file = config.file().clone();
    if image.level >= FeatureLevel::V2 {
        file.retain(|name, _| !CLUSTER_WIDE.contains(&name.as_str()));
        file.extend(Overrides::clone(&image.file_settings));
    } else if image.default_min_isr > 1 {
        file.insert(MIN_ISR.into(), image.default_min_isr.to_string());
    } else {
        file.remove(MIN_ISR);
    }
    file
}
