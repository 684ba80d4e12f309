//! `penstock cluster settings`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clap::value_parser;
use penstock_client::{Client, Config, Resource, Source};
use penstock_core::NodeId;
use serde_json::{Value, json};

use crate::config_changes::setting_text;
use crate::output::{Output, cells, commas, or_dash, table, word};

#[derive(clap::Args)]
pub struct Args {
    /// Show these settings, wherever their values come from [default: those set by dynamic
    /// configuration]
    #[arg(value_name = "KEY", conflicts_with = "all")]
    keys: Vec<String>,
    /// Show every setting
    #[arg(short, long)]
    all: bool,
    /// Ask only this broker
    #[arg(long, value_name = "ID", value_parser = value_parser!(i32).range(0..))]
    broker: Option<i32>,
}

impl Args {
    fn wants(&self, config: &Config) -> bool {
        match &self.keys[..] {
            [] => self.all || matches!(config.source, Source::Broker | Source::Cluster),
            keys => keys.contains(&config.name),
        }
    }
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    // Each value, with the brokers on which it is in force.
    let mut found = BTreeMap::<Config, Vec<NodeId>>::new();
    let brokers = match args.broker {
        Some(id) => vec![super::live_broker(client, id)?],
        None => client.metadata(Some(&[]))?.brokers.iter().map(|broker| broker.id).collect(),
    };
    for id in brokers {
        for config in client.configs(Resource::Broker(id))? {
            found.entry(config).or_default().push(id);
        }
    }
    if args.broker.is_none() {
        // A cluster-wide value is listed even if every broker overrides it.
        for config in client.configs(Resource::Cluster)? {
            if !found.keys().any(|it| it.name == config.name && it.source == Source::Cluster) {
                found.insert(config, Vec::new());
            }
        }
    }
    found.retain(|config, _| args.wants(config));
    for key in &args.keys {
        ensure!(found.keys().any(|it| it.name == *key), "the brokers show no setting {key}");
    }

    let rows = found.iter().map(|(config, brokers)| {
        let value = config.value.as_deref().map(|value| setting_text(&config.name, value));
        let live = if config.is_read_only { "no" } else { "yes" };
        cells([&config.name, &word(config.source), &live, &commas(brokers), &or_dash(value)])
    });
    let text = match found.is_empty() {
        true => "No setting has a dynamic value. --all shows the rest.".into(),
        false => table(["SETTING", "SOURCE", "DYNAMIC", "BROKERS", "VALUE"], rows),
    };
    let settings = found.iter().map(|(config, brokers)| {
        json!({
            "name": config.name,
            "value": config.value,
            "source": word(config.source),
            "live": !config.is_read_only,
            "brokers": brokers,
        })
    });
    output.show(&text, &json!({ "settings": Value::from_iter(settings) }))
}
