//! Turns keys and values in Confluent's framing into JSON, with Avro, Protobuf and JSON Schema schemas
//! from a registry. The framing is a zero byte, a schema id of four bytes, and the encoded value.

mod avro;
mod protobuf;
mod registry;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use registry::{Registry, Source};

const MAX_CACHED_SCHEMAS: usize = 1000;
/// How long a failure to get a schema stands before the registry is asked again.
const RETRY_DELAY: Duration = Duration::from_secs(5);

pub struct Decoder {
    registry: Registry,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    schemas: HashMap<u32, (Instant, Result<Arc<Schema>, Failure>)>,
    outage: Option<(Instant, Failure)>,
}

enum Schema {
    Avro(avro::Schema),
    Protobuf(protobuf::Schema),
    Json,
}

pub struct Decoded {
    pub schema_id: u32,
    /// The registry's name for the kind of schema.
    pub schema_type: &'static str,
    pub json: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Failure {
    /// The registry gave no usable response, so no schema can be had.
    Registry(String),
    /// The schema is unknown or invalid, or the bytes do not fit it. Any value that begins with a
    /// zero, such as a small number, looks framed.
    Value { schema_id: u32, cause: String },
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Registry(cause) => write!(f, "cannot use the schema registry: {cause}"),
            Self::Value { schema_id, cause } => {
                write!(f, "cannot decode by schema {schema_id}: {cause}")
            }
        }
    }
}

impl Schema {
    fn compile(source: Source) -> Result<Self> {
        Ok(match source.schema_type.as_str() {
            "AVRO" => Self::Avro(avro::Schema::compile(&source)?),
            "PROTOBUF" => Self::Protobuf(protobuf::Schema::compile(source)?),
            "JSON" => Self::Json,
            other => bail!("its type {other} is not AVRO, PROTOBUF or JSON"),
        })
    }

    fn decode(&self, body: &[u8]) -> Result<(&'static str, String)> {
        Ok(match self {
            Self::Avro(schema) => ("AVRO", schema.decode(body)?),
            Self::Protobuf(schema) => ("PROTOBUF", schema.decode(body)?),
            Self::Json => {
                serde_json::from_slice::<serde::de::IgnoredAny>(body).context("it is not JSON")?;
                // JSON has line breaks only between its tokens, and each record is to be one line.
                ("JSON", str::from_utf8(body)?.replace(['\n', '\r'], " "))
            }
        })
    }
}

impl Decoder {
    /// Takes `schema.registry.url`: one or more URLs with commas between them. Nothing is asked yet.
    pub fn new(urls: &str) -> Result<Self> {
        Ok(Self { registry: Registry::new(urls)?, cache: Mutex::default() })
    }

    /// `None` for bytes that are not framed.
    pub fn decode(&self, bytes: &[u8]) -> Option<Result<Decoded, Failure>> {
        let (&[0, ref id @ ..], body) = bytes.split_first_chunk::<5>()? else { return None };
        // Registries count their ids from 1.
        let schema_id = Some(u32::from_be_bytes(*id)).filter(|id| *id > 0)?;
        Some(self.schema(schema_id).and_then(|schema| {
            let failure = |error| Failure::Value { schema_id, cause: format!("{error:#}") };
            let (schema_type, json) = schema.decode(body).map_err(failure)?;
            Ok(Decoded { schema_id, schema_type, json })
        }))
    }

    fn schema(&self, schema_id: u32) -> Result<Arc<Schema>, Failure> {
        let mut cache = self.cache.lock().expect("a panic ends the process");
        let is_recent = |at: &Instant| at.elapsed() < RETRY_DELAY;
        if let Some((_, known)) =
            cache.schemas.get(&schema_id).filter(|(at, it)| it.is_ok() || is_recent(at))
        {
            return known.clone();
        } else if let Some((_, failure)) = cache.outage.as_ref().filter(|(at, _)| is_recent(at)) {
            return Err(failure.clone());
        }
        let source = self
            .registry
            .source(schema_id)
            .map_err(|error| Failure::Registry(format!("{error:#}")));
        let source =
            source.inspect_err(|failure| cache.outage = Some((Instant::now(), failure.clone())))?;
        let schema = source.context("the registry has no such schema").and_then(Schema::compile);
        let schema = schema
            .map(Arc::new)
            .map_err(|error| Failure::Value { schema_id, cause: format!("{error:#}") });
        if cache.schemas.len() >= MAX_CACHED_SCHEMAS {
            cache.schemas.clear();
        }
        cache.schemas.insert(schema_id, (Instant::now(), schema.clone()));
        schema
    }
}
