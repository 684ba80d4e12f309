//! Parses and previews changes to the configuration of a topic, a group or brokers.

use anyhow::{Result, anyhow, ensure};
use penstock_client::units::{setting_value, show_setting};
use penstock_client::{Client, Config, ConfigChange, Resource};

use crate::confirmation::PlanFlags;
use crate::output::Output;

pub fn parse_setting(text: &str) -> Result<(String, String)> {
    let (key, value) = crate::settings::key_and_value(text).map_err(|cause| anyhow!(cause))?;
    let value = setting_value(&key, &value)?;
    Ok((key, value))
}

/// Formats a value with its unit beside it, as in `604800000 (7d)`.
pub fn setting_text(key: &str, value: &str) -> String {
    show_setting(key, value).map_or(value.into(), |readable| format!("{value} ({readable})"))
}

/// Combines the values of `--config` and `--delete-config`.
pub fn changes(set: Vec<(String, String)>, deleted: Vec<String>) -> Vec<ConfigChange> {
    let set = set.into_iter().map(|(key, value)| (key, Some(value)));
    set.chain(deleted.into_iter().map(|key| (key, None))).collect()
}

/// A description of the planned changes, and of those that could delete data.
#[derive(Default)]
pub struct Preview {
    pub lines: Vec<String>,
    pub risks: Vec<String>,
}

impl Preview {
    /// Previews the changes. Fails if the cluster would reject them.
    pub fn of(client: &mut Client, resource: Resource, changes: &[ConfigChange]) -> Result<Self> {
        let mut preview = Self::default();
        if changes.is_empty() {
            return Ok(preview);
        }
        let current = client.configs(resource)?;
        client.check_configs(resource, changes)?;
        for (key, value) in changes {
            let old = current.iter().find(|config| config.name == *key);
            // Brokers accept the removal of any key, so a misspelt key would seem to have been
            // removed.
            match resource {
                _ if value.is_some() => {}
                Resource::Topic(_) | Resource::Group(_) => {
                    ensure!(old.is_some(), "{resource} has no setting {key}")
                }
                _ => ensure!(
                    old.is_some_and(|old| old.is_override),
                    "{resource} has no dynamic value of its own for {key}. See `cluster settings`"
                ),
            }
            let old =
                old.cloned().unwrap_or_else(|| Config { name: key.clone(), ..Config::default() });
            if old.may_delete_records(value.as_deref()) {
                preview.risks.push(format!("Changing {key} may delete records."));
            }
            let shown = |value: Option<&str>| match value {
                None => "default".into(),
                Some("") => "empty".into(),
                Some(value) => setting_text(key, value),
            };
            let (old, new) = (shown(old.value.as_deref()), shown(value.as_deref()));
            preview.lines.push(format!("{key}: {old} -> {new}"));
        }
        Ok(preview)
    }

    /// Shows the changes, and asks for confirmation if any could delete data. Returns whether to go
    /// ahead.
    pub fn approve(&self, resource: Resource, flags: &PlanFlags, output: Output) -> Result<bool> {
        let question = format!("{} Alter {resource}?", self.risks.join(" "));
        flags.approve(output, &self.lines.join("\n"), (!self.risks.is_empty()).then_some(&question))
    }
}
