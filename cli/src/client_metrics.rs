//! `penstock client-metrics`: the subscriptions that make clients push their metrics (KIP-714).

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ArgGroup;
use penstock_client::units::{parse_duration, show_duration};
use penstock_client::{Client, Resource};
use penstock_config::items;
use serde::Serialize;
use serde_json::json;

use crate::confirmation::Confirmation;
use crate::output::{Output, cells, commas, print_stderr, table};
use crate::remote::RemoteCommand;

pub type Args = RemoteCommand<Command>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the subscriptions
    List,
    /// Create a subscription, or change some of its settings
    Set(SetArgs),
    /// Delete subscriptions
    Delete {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct SetArgs {
    name: String,
    /// Prefixes of the metrics' names, such as org.apache.kafka.producer., or * for all
    #[arg(long, group = "change", value_name = "PREFIX", value_delimiter = ',')]
    metrics: Vec<String>,
    /// How often a client pushes, from 100ms to 1h [default: 5m]
    #[arg(long, group = "change", value_name = "TIME", value_parser = parse_duration)]
    interval: Option<Duration>,
    /// Subscribe only to the clients that match, as in client_id=billing-.*. May be repeated. An
    /// empty value matches every client
    #[arg(long = "match", group = "change", value_name = "SELECTOR=REGEX")]
    selectors: Vec<String>,
}

#[derive(Serialize)]
struct Subscription {
    name: String,
    metrics: Vec<String>,
    interval_ms: u64,
    #[serde(rename = "match")]
    selectors: Vec<String>,
}

const KEYS: [&str; 3] = ["metrics", "interval.ms", "match"];

pub fn run(Args { command, remote, output }: Args) -> Result<()> {
    let client = &mut remote.connect()?;
    let existing = client.config_resources(Resource::ClientMetrics(""))?;
    let existing = existing.context("the brokers are too old to list their subscriptions")?;
    match command {
        Command::List => list(&existing, client, output),
        Command::Set(args) => set(args, &existing, client, output),
        Command::Delete { names, confirmation } => {
            let names = Vec::from_iter(BTreeSet::from_iter(names.iter().map(String::as_str)));
            for name in &names {
                ensure!(existing.iter().any(|it| it == name), "subscription {name} does not exist");
            }
            confirmation.ask(&format!("Delete {}?", names.join(", ")))?;
            let unset = KEYS.map(|key| (key.to_string(), None));
            output.delete_each("subscription", &names, |name| {
                Ok(client.alter_configs(Resource::ClientMetrics(name), &unset)?)
            })
        }
    }
}

fn describe(name: &str, client: &mut Client) -> Result<Subscription> {
    let configs = client.configs(Resource::ClientMetrics(name))?;
    let [metrics, interval, selectors] = KEYS.map(|key| {
        configs.iter().find(|it| it.name == key).and_then(|it| it.value.as_deref()).unwrap_or("")
    });
    Ok(Subscription {
        name: name.into(),
        metrics: items(metrics).map(String::from).collect(),
        interval_ms: interval.parse().with_context(|| format!("{name} has no valid interval"))?,
        selectors: items(selectors).map(String::from).collect(),
    })
}

fn text(subscriptions: &[Subscription]) -> String {
    let rows = subscriptions.iter().map(|it| {
        let interval = show_duration(Duration::from_millis(it.interval_ms));
        cells([&it.name, &interval, &commas(&it.metrics), &commas(&it.selectors)])
    });
    table(["SUBSCRIPTION", "INTERVAL", "METRICS", "MATCH"], rows)
}

fn list(names: &[String], client: &mut Client, output: Output) -> Result<()> {
    let all = names.iter().map(|name| describe(name, client)).collect::<Result<Vec<_>>>()?;
    let text = if all.is_empty() { "There are no subscriptions.".into() } else { text(&all) };
    output.show(&text, &json!({ "subscriptions": all }))
}

fn set(args: SetArgs, existing: &[String], client: &mut Client, output: Output) -> Result<()> {
    let SetArgs { name, metrics, interval, selectors } = args;
    ensure!(existing.contains(&name) || !metrics.is_empty(), "a new subscription needs --metrics");
    let joined = |list: Vec<String>| (!list.is_empty()).then(|| list.join(","));
    let values =
        [joined(metrics), interval.map(|it| it.as_millis().to_string()), joined(selectors)];
    let given = KEYS.into_iter().zip(values).filter(|(_, value)| value.is_some());
    let changes = Vec::from_iter(given.map(|(key, value)| (key.to_string(), value)));
    client.alter_configs(Resource::ClientMetrics(&name), &changes)?;
    if !client.has_client_telemetry().unwrap_or(true) {
        print_stderr("warning: no broker takes clients' metrics. On Penstock, set http.listener");
    }
    let subscription = [describe(&name, client)?];
    output.show(&text(&subscription), &json!(subscription[0]))
}
