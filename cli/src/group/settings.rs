//! `penstock group settings` and `penstock group alter`.

use anyhow::Result;
use clap::ArgGroup;
use penstock_client::{Client, Resource};
use serde_json::{Value, json};

use crate::config_changes::{Preview, changes, parse_setting, setting_text};
use crate::confirmation::PlanFlags;
use crate::output::{Output, cells, or_dash, table, word};

pub fn show(name: &str, client: &mut Client, output: Output) -> Result<()> {
    let configs = client.configs(Resource::Group(name))?;
    let rows = configs.iter().map(|config| {
        let value = config.value.as_deref().map(|value| setting_text(&config.name, value));
        cells([&config.name, &word(config.source), &or_dash(value)])
    });
    let settings = (configs.iter())
        .map(|it| json!({ "name": it.name, "value": it.value, "source": word(it.source) }));
    let json = json!({ "name": name, "settings": Value::from_iter(settings) });
    output.show(&table(["SETTING", "SOURCE", "VALUE"], rows), &json)
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct AlterArgs {
    name: String,
    /// A setting, such as consumer.session.timeout.ms=1m. May be repeated
    #[arg(short, long, group = "change", value_name = "KEY=VALUE", value_parser = parse_setting)]
    config: Vec<(String, String)>,
    /// Return a setting to its default. May be repeated
    #[arg(long, group = "change", value_name = "KEY")]
    delete_config: Vec<String>,
    #[command(flatten)]
    plan_flags: PlanFlags,
}

pub fn alter(args: AlterArgs, client: &mut Client, output: Output) -> Result<()> {
    let AlterArgs { name, config, delete_config, plan_flags } = args;
    let (group, changes) = (Resource::Group(&name), changes(config, delete_config));
    if Preview::of(client, group, &changes)?.approve(group, &plan_flags, output)? {
        client.alter_configs(group, &changes)?;
    }
    let configs = Value::from_iter(changes);
    let json = json!({ "name": name, "dry_run": plan_flags.dry_run, "configs": configs });
    output.show(plan_flags.closing(&format!("Altered {group}.")), &json)
}
