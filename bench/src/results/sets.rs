//! Sorts runs by what differs between them: into sets, one for each file or set-up, and within a set
//! by the settings that a sweep varies.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::Run;

/// Settings by name, with their values as text.
pub(super) type Named = BTreeMap<String, String>;

/// The runs of one set-up.
pub struct Set {
    pub name: String,
    pub runs: Vec<Run>,
}

impl Set {
    /// Makes a set of each set-up among `runs`. `source` names where they come from, if that is needed
    /// to tell them from other runs.
    pub fn split(source: Option<&str>, runs: &[Run]) -> Vec<Self> {
        let mut sets: Vec<Self> = Vec::new();
        for run in runs {
            let name = source.into_iter().chain(run.setup.as_deref());
            let name = name.collect::<Vec<_>>().join(": ");
            match sets.iter_mut().find(|set| set.name == name) {
                Some(set) => set.runs.push(run.clone()),
                None => sets.push(Self { name, runs: vec![run.clone()] }),
            }
        }
        sets
    }

    /// The runs that have these values for the `swept` settings.
    pub(super) fn at(&self, swept: &BTreeSet<String>, values: &Named) -> Vec<&Run> {
        self.runs.iter().filter(|run| values_of(run, swept) == *values).collect()
    }
}

/// The settings that were chosen for a run. A search's rate is its result, and so is left out.
pub(super) fn named_settings(run: &Run) -> Named {
    let settings = serde_json::to_value(&run.settings).ok();
    let settings = settings.as_ref().and_then(Value::as_object).into_iter().flatten();
    let named = settings.filter_map(|(name, value)| {
        let text = match (name.as_str(), value) {
            ("rate", _) if run.search.is_some() => return None,
            ("rate", Value::Null) => "max".into(),
            (_, Value::Null | Value::Object(_)) => return None,
            (_, Value::String(text)) => text.clone(),
            _ => value.to_string().trim_end_matches(".0").into(),
        };
        Some((if name == "copies" { "replication_factor" } else { name }.into(), text))
    });
    let (mut named, cluster): (Named, _) = (named.collect(), &run.cluster);
    named.extend(run.settings.topic_config.clone());
    named.extend(cluster.overrides.clone());
    let security = cluster.security.as_ref().filter(|it| it.protocol != "PLAINTEXT");
    let others = [
        ("brokers", Some(cluster.brokers.to_string())),
        ("threads", Some(run.generator.cpus.len().to_string())),
        ("bootstrap", (!cluster.is_own).then(|| cluster.bootstrap.join(","))),
        ("data_dir", cluster.data_dir.as_ref().map(|dir| dir.display().to_string())),
        ("security", security.map(|it| it.to_string())),
    ];
    named.extend(others.into_iter().filter_map(|(name, value)| Some((name.into(), value?))));
    named
}

/// The names of the settings that are not the same in all.
pub(super) fn varied(all: &[Named]) -> BTreeSet<String> {
    let Some(first) = all.first() else { return BTreeSet::new() };
    let differing = all.iter().flat_map(|named| {
        named.keys().chain(first.keys()).filter(|name| named.get(*name) != first.get(*name))
    });
    differing.cloned().collect()
}

/// The names of the settings that vary within any set. Left out are those that only follow another,
/// as the replication factor follows the nodes, in some of the sweeps.
pub(super) fn swept(sets: &[Set]) -> BTreeSet<String> {
    let within = |set: &Set| varied(&Vec::from_iter(set.runs.iter().map(named_settings)));
    let each: Vec<_> = sets.iter().map(within).filter(|names| !names.is_empty()).collect();
    let all: BTreeSet<_> = each.iter().flatten().cloned().collect();
    let mut shared = all.clone();
    shared.retain(|name| each.iter().all(|names| names.contains(name)));
    let tells_apart =
        |set: &Set| combinations(&set.runs, &shared).len() == combinations(&set.runs, &all).len();
    if sets.iter().all(tells_apart) { shared } else { all }
}

pub(super) fn values_of(run: &Run, names: &BTreeSet<String>) -> Named {
    named_settings(run).into_iter().filter(|(name, _)| names.contains(name)).collect()
}

/// Each combination of values that the runs have for `names`, in the order of first appearance.
pub(super) fn combinations<'a>(
    runs: impl IntoIterator<Item = &'a Run>,
    names: &BTreeSet<String>,
) -> Vec<Named> {
    let mut seen = BTreeSet::new();
    let all = runs.into_iter().map(|run| values_of(run, names));
    all.filter(|values| seen.insert(values.clone())).collect()
}

/// Each setting of these runs, with its values separated by commas.
pub(super) fn all_values(runs: &[Run]) -> Named {
    let mut all = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, value) in runs.iter().flat_map(named_settings) {
        all.entry(name).or_default().insert(value);
    }
    all.into_iter().map(|(name, values)| (name, Vec::from_iter(values).join(","))).collect()
}

/// Formats settings as `name=value`.
pub(super) fn describe(named: &Named) -> String {
    named.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
}

/// For each run, the settings in which it differs from the other runs.
pub(super) fn differences<'a>(runs: impl Iterator<Item = &'a Run> + Clone) -> Vec<String> {
    let names = varied(&Vec::from_iter(runs.clone().map(named_settings)));
    runs.map(|run| describe(&values_of(run, &names))).collect()
}
