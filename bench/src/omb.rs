//! Translates OpenMessaging Benchmark's workload and Kafka driver files into flags of `penstock
//! bench`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use penstock_config::{parse_properties, shown_key};
use penstock_core::metadata::Overrides;
use yaml_rust2::{Yaml, YamlLoader};

use crate::text_file;

/// How many keys OpenMessaging Benchmark's key distributors draw from.
const KEYS: &str = "10000";

/// Each row has a key, the flag that takes the key's value, and the unit to append to the value.
type Table = [(&'static str, &'static str, &'static str)];

const WORKLOAD: &Table = &[
    ("topics", "topics", ""),
    ("partitionsPerTopic", "partitions", ""),
    ("messageSize", "record-size", ""),
    ("subscriptionsPerTopic", "subscriptions", ""),
    ("producersPerTopic", "producers", ""),
    ("consumerPerSubscription", "consumers", ""),
    ("producerRate", "rate", ""),
    ("consumerBacklogSizeGB", "backlog", "GiB"),
    ("testDurationMinutes", "duration", "m"),
    ("warmupDurationMinutes", "warmup", "m"),
];
const WORKLOAD_OTHERS: &[&str] = &[
    "name",
    "keyDistributor",
    "payloadFile",
    "useRandomizedPayloads",
    "randomBytesRatio",
    "randomizedPayloadPoolSize",
    "backlogDrainRatio",
    "sampleRateMillis",
];
const DRIVER: &[&str] = &[
    "name",
    "driverClass",
    "replicationFactor",
    "topicConfig",
    "commonConfig",
    "producerConfig",
    "consumerConfig",
    "reset",
];
const CLIENT: &Table = &[
    ("bootstrap.servers", "bootstrap-server", ""),
    ("request.timeout.ms", "request-timeout", "ms"),
];
const PRODUCER: &Table = &[
    ("acks", "acks", ""),
    ("batch.size", "batch-size", ""),
    ("compression.type", "codec", ""),
    ("enable.idempotence", "idempotence", ""),
    ("linger.ms", "linger", "ms"),
    ("max.in.flight.requests.per.connection", "in-flight", ""),
    ("max.request.size", "request-size", ""),
    ("retries", "retries", ""),
];
const CONSUMER: &Table =
    &[("max.partition.fetch.bytes", "fetch-size", ""), ("group.protocol", "group-protocol", "")];
/// Client settings that match what the generator always does, and so need no warning.
const AS_IS: [(&str, &str); 2] =
    [("auto.offset.reset", "earliest"), ("enable.auto.commit", "false")];

/// The meaning of one file. Among its flags, a later flag overrides an earlier one.
#[derive(Debug, Default)]
pub struct Translation {
    pub flags: Vec<Flag>,
    /// The client properties for TLS and SASL.
    pub security: Overrides,
    /// Warnings about settings in the file that the generator does not follow.
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub struct Flag {
    pub name: &'static str,
    pub value: String,
    /// The key that the file uses for this flag.
    pub key: String,
}

impl Translation {
    fn set(&mut self, name: &'static str, value: impl Into<String>, key: &str) {
        self.flags.push(Flag { name, value: value.into(), key: key.into() });
    }

    /// Sets the flag for `key`, and returns whether the table has that key.
    fn look_up(&mut self, table: &Table, key: &str, value: &str) -> Result<bool> {
        let Some((_, flag, unit)) = table.iter().find(|row| row.0 == key) else { return Ok(false) };
        ensure!(
            unit.is_empty() || value.parse::<f64>().is_ok(),
            "{key} must be a plain number, and is `{value}`"
        );
        self.set(flag, format!("{value}{unit}"), key);
        Ok(true)
    }
}

pub fn read_workload(path: &Path) -> Result<Translation> {
    let text = text_file::read(path)?;
    workload(&text, path).with_context(|| format!("workload {}", path.display()))
}

pub fn read_driver(path: &Path) -> Result<Translation> {
    driver(&text_file::read(path)?).with_context(|| format!("driver {}", path.display()))
}

/// Reads a YAML document's keys and scalar values. Every key must be in `known`. Empty values are
/// left out.
fn fields(text: &str, known: &[&str]) -> Result<BTreeMap<String, String>> {
    // Text copied from a web page has no-break spaces.
    let text = text.replace('\u{a0}', " ");
    let mut documents = YamlLoader::load_from_str(&text).context("it is not YAML")?;
    documents.retain(|document| !matches!(document, Yaml::Null | Yaml::BadValue));
    let [Yaml::Hash(pairs)] = &documents[..] else {
        bail!("it must be one YAML document of `key: value` lines");
    };
    let plain = |value: &Yaml| match value {
        Yaml::String(text) | Yaml::Real(text) => Some(text.trim().to_string()),
        Yaml::Integer(number) => Some(number.to_string()),
        Yaml::Boolean(truth) => Some(truth.to_string()),
        Yaml::Null => Some(String::new()),
        _ => None,
    };
    let mut fields = BTreeMap::new();
    for (key, value) in pairs {
        let key = plain(key).context("a key is not plain text")?;
        if !known.contains(&key.as_str()) {
            let near = known.iter().find(|it| strsim::jaro_winkler(it, &key) > 0.93);
            let hint = near.map_or(format!("The keys are {}", known.join(", ")), |near| {
                format!("Did you mean {near}?")
            });
            bail!("`{key}` is not a key of such a file. {hint}");
        }
        let value = plain(value).with_context(|| format!("{key} must have one plain value"))?;
        fields.extend((!value.is_empty()).then_some((key, value)));
    }
    Ok(fields)
}

fn workload(text: &str, path: &Path) -> Result<Translation> {
    let known = WORKLOAD.iter().map(|row| row.0).chain(WORKLOAD_OTHERS.iter().copied());
    let fields = fields(text, &known.collect::<Vec<_>>())?;
    let get = |key: &str| fields.get(key).map(String::as_str);
    let mut out = Translation::default();
    out.set("warmup", "1m", "warmupDurationMinutes");
    for (key, value) in &fields {
        match (key.as_str(), value.as_str()) {
            ("producerRate", "0") => {
                out.set("rate", "max", key);
                out.warnings.push(
                    "producerRate 0 runs without a limit; --find-max searches for a rate".into(),
                );
            }
            // Without subscriptions nothing reads during the run, and the check reads the log
            // afterwards.
            ("subscriptionsPerTopic", "0") => out.set("consumers", "0", key),
            ("keyDistributor", "NO_KEY") => out.set("keys", "0", key),
            ("keyDistributor", "KEY_ROUND_ROBIN" | "RANDOM_NANO") => out.set("keys", KEYS, key),
            ("keyDistributor", _) => {
                bail!("{key} must be NO_KEY, KEY_ROUND_ROBIN or RANDOM_NANO, and is `{value}`")
            }
            ("backlogDrainRatio", _) if value.parse() != Ok(1.0) => {
                out.warnings.push(format!("{key} has no effect: the whole backlog is read"));
            }
            ("sampleRateMillis", _) => {
                out.warnings
                    .push(format!("{key} has no effect: the run's length sets its samples"));
            }
            _ => drop(out.look_up(WORKLOAD, key, value)?),
        }
    }
    let is_randomized = get("useRandomizedPayloads").unwrap_or("false").to_lowercase();
    match (is_randomized.as_str(), get("payloadFile")) {
        ("true" | "yes", _) => {
            let ratio = get("randomBytesRatio").unwrap_or("0");
            let random = ratio.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
            let random: f64 = random
                .ok_or_else(|| anyhow!("randomBytesRatio must be from 0 to 1, and is `{ratio}`"))?;
            out.set("compressible", (1.0 - random).to_string(), "randomBytesRatio");
            if let Some(size) = get("randomizedPayloadPoolSize") {
                out.set("payload-pool", size, "randomizedPayloadPoolSize");
            }
        }
        ("false" | "no", Some(file)) => {
            // OpenMessaging Benchmark's own workloads name files from the top of its repository,
            // one directory up.
            let dir = path.parent().unwrap_or(path);
            let above = dir.file_name().and(dir.parent()).map_or(dir.join(".."), Path::to_path_buf);
            let near = [dir.join(file), above.join(file)];
            let found = [file.into()].into_iter().chain(near).find(|path| path.exists());
            out.set("payload-file", found.unwrap_or(file.into()).to_string_lossy(), "payloadFile");
        }
        ("false" | "no", None) => {}
        (other, _) => bail!("useRandomizedPayloads must be true or false, and is `{other}`"),
    }
    Ok(out)
}

fn driver(text: &str) -> Result<Translation> {
    let fields = fields(text, DRIVER)?;
    if let Some(class) = fields.get("driverClass").map(|class| (class, class.to_lowercase())) {
        let is_kafka = ["kafka", "redpanda"].iter().any(|name| class.1.contains(name));
        ensure!(is_kafka, "{} does not speak Kafka's protocol", class.0);
    }
    let properties = |section: &str| {
        let text = fields.get(section).map_or("", String::as_str);
        parse_properties(text.as_bytes()).with_context(|| section.to_string())
    };
    let mut out = Translation::default();
    // These are the Java producer's defaults, which the file's author relied on.
    out.set("batch-size", "16384", "batch.size");
    out.set("linger", "5ms", "linger.ms");
    if let Some(replication_factor) = fields.get("replicationFactor") {
        out.set("replication-factor", replication_factor, "replicationFactor");
    }
    if fields.get("reset").is_some_and(|reset| reset != "false") {
        out.warnings.push("reset has no effect: a run removes only its own topics".into());
    }
    for property in properties("topicConfig")? {
        out.set("topic-config", format!("{}={}", property.key, property.value), &property.key);
    }
    for (section, tables) in [
        ("commonConfig", &[CLIENT, PRODUCER, CONSUMER][..]),
        ("consumerConfig", &[CLIENT, CONSUMER]),
        ("producerConfig", &[CLIENT, PRODUCER]),
    ] {
        for property in properties(section)? {
            let (key, value) = (property.key.as_str(), property.value.as_str());
            if out.look_up(&tables.concat(), key, value)? || AS_IS.contains(&(key, value)) {
                continue;
            }
            if ["security.protocol", "ssl.", "sasl."].iter().any(|start| key.starts_with(start)) {
                let earlier = out.security.insert(key.into(), value.into());
                ensure!(
                    earlier.is_none_or(|earlier| earlier == value),
                    "{key} has two values, and all of the generator's clients connect alike"
                );
                continue;
            }
            ensure!(
                key != "transactional.id",
                "{key}={value} cannot be honoured: each producer has an id of its own under --transaction-interval"
            );
            out.warnings.push(format!("{} in {section} has no effect", shown_key(key)));
        }
    }
    Ok(out)
}
