//! The settings of tiered storage.

use penstock_core::Millis;
use url::Url;

use super::Overrides;
use super::setting::{Conflict, Values};

pub const TIERED_STORAGE: &str = "remote.log.storage.system.enable";
pub const REMOTE_STORAGE: &str = "remote.storage.enable";
pub const DELETE_ON_DISABLE: &str = "remote.log.delete.on.disable";
pub const CLEANUP_POLICY_DEFAULT: &str = "log.cleanup.policy";
pub const STORAGE_URL: &str = "remote.log.storage.url";
/// The value of a local retention setting that stands for the total retention.
const AS_TOTAL: i64 = -2;

/// A node's settings.
#[derive(Clone, Debug)]
pub struct RemoteConfig {
    /// The bucket, if tiered storage is on.
    pub url: Option<Url>,
    pub upload_interval_ms: Millis,
    /// `None` leaves the size to the machine.
    pub cache_bytes: Option<usize>,
}

/// A topic's settings.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicRemoteConfig {
    pub is_enabled: bool,
    pub is_copy_disabled: bool,
    pub(super) local_retention_ms: Option<u64>,
    pub(super) local_retention_bytes: Option<u64>,
}

pub fn parse_storage_url(text: &str) -> Option<Url> {
    let url = Url::parse(text).ok()?;
    let has_place = match url.scheme() {
        "s3" | "gs" | "az" => url.has_host(),
        "file" => !url.has_host(),
        _ => false,
    };
    let is_plain = url.username().is_empty()
        && url.password().is_none()
        && url.port().is_none()
        && url.query().is_none()
        && url.fragment().is_none();
    (has_place && is_plain).then_some(url)
}

impl RemoteConfig {
    pub(super) fn read(values: &impl Values) -> Result<Self, Conflict> {
        let url = values.optional::<String>(STORAGE_URL).and_then(|text| parse_storage_url(&text));
        if values.flag(TIERED_STORAGE) && url.is_none() {
            let problem = format!(
                "{TIERED_STORAGE} needs {STORAGE_URL}, such as s3://BUCKET/PREFIX. Kafka's plug-ins are not used"
            );
            return Err((TIERED_STORAGE, problem));
        }
        Ok(Self {
            url: url.filter(|_| values.flag(TIERED_STORAGE)),
            upload_interval_ms: values.get("remote.log.upload.interval.ms"),
            cache_bytes: values.optional("remote.log.cache.bytes"),
        })
    }
}

impl TopicRemoteConfig {
    pub(super) fn read(values: &impl Values) -> Self {
        let local = |name, total| {
            if values.get::<i64>(name) == AS_TOTAL {
                values.optional(total)
            } else {
                values.optional(name)
            }
        };
        Self {
            is_enabled: values.flag(REMOTE_STORAGE),
            is_copy_disabled: values.flag("remote.log.copy.disable"),
            local_retention_ms: local("local.retention.ms", "retention.ms"),
            local_retention_bytes: local("local.retention.bytes", "retention.bytes"),
        }
    }
}

/// Whether `settings` turn the flag `name` on.
pub fn is_set(settings: &Overrides, name: &str) -> bool {
    settings.get(name).is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
}

/// Kafka's rules for a tiered topic's local retention, as far as the topic's own settings show them.
pub(super) fn check_local_retention(overrides: &Overrides) -> Result<(), String> {
    let number =
        |name: &str| overrides.get(name).and_then(|value| value.trim().parse::<i64>().ok());
    for total_name in ["retention.ms", "retention.bytes"]
        .into_iter()
        .filter(|_| is_set(overrides, REMOTE_STORAGE))
    {
        let name = format!("local.{total_name}");
        let Some(local) = number(&name).filter(|local| *local != AS_TOTAL) else { continue };
        let total = number(total_name);
        if is_set(overrides, "remote.log.copy.disable") && total != Some(local) {
            return Err(format!(
                "{name} cannot be {local} with remote.log.copy.disable: it must be -2, or equal to {total_name}"
            ));
        }
        if let Some(total) = total.filter(|total| *total >= 0 && !(0..=*total).contains(&local)) {
            return Err(format!(
                "{name} cannot be {local}: it must be at most {total_name}, {total}"
            ));
        }
    }
    Ok(())
}
