//! Gets a schema, and the schemas that it refers to, through the REST API of Confluent's registry.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use ureq::http::{StatusCode, Uri};

const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_RESPONSE_BYTES: u64 = 4 << 20;
const MAX_REFERENCES: usize = 200;

pub(crate) struct Registry {
    agent: ureq::Agent,
    /// Each URL, which may hold a password, with its host for messages.
    urls: Vec<(String, String)>,
}

pub(crate) struct Source {
    pub schema_type: String,
    pub text: String,
    /// The name and text of every schema that this one needs, each after those that it needs itself.
    pub references: Vec<(String, String)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Response {
    schema: String,
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    subject: String,
    version: i64,
}

impl Registry {
    pub fn new(urls: &str) -> Result<Self> {
        let parse = |url: &str| {
            let uri: Uri = url
                .trim()
                .parse()
                .ok()
                .filter(|it: &Uri| matches!(it.scheme_str(), Some("http" | "https")))?;
            let host = uri.authority()?.as_str().rsplit('@').next()?.to_string();
            Some((url.trim().trim_end_matches('/').to_string(), host))
        };
        let urls: Vec<_> = (urls.split(',').map(parse).collect::<Option<_>>()).context(
            "schema.registry.url must be one or more URLs that begin with http:// or https://",
        )?;
        let has_tls = urls.iter().any(|(url, _)| url.starts_with("https"));
        let roots =
            if has_tls { rustls_native_certs::load_native_certs().certs } else { Vec::new() };
        Ok(Self { agent: penstock_security::oauth::http_agent(&roots, TIMEOUT), urls })
    }

    /// `None` if the registry has no schema with this id.
    pub fn source(&self, id: u32) -> Result<Option<Source>> {
        let Some(response) = self.get(&format!("schemas/ids/{id}"))? else { return Ok(None) };
        let mut references = Vec::new();
        self.resolve(response.references, &mut Vec::new(), &mut references)?;
        let schema_type = response.schema_type.unwrap_or("AVRO".into());
        Ok(Some(Source { schema_type, text: response.schema, references }))
    }

    fn resolve(
        &self,
        wanted: Option<Vec<Reference>>,
        seen: &mut Vec<String>,
        found: &mut Vec<(String, String)>,
    ) -> Result<()> {
        for Reference { name, subject, version } in wanted.into_iter().flatten() {
            if seen.contains(&name) {
                continue;
            }
            seen.push(name.clone());
            ensure!(seen.len() <= MAX_REFERENCES, "a schema has over {MAX_REFERENCES} references");
            let segment: String = form_urlencoded::byte_serialize(subject.as_bytes()).collect();
            // A reference that is missing shows as an error when the schema is compiled.
            if let Some(response) =
                self.get(&format!("subjects/{}/versions/{version}", segment.replace('+', "%20")))?
            {
                self.resolve(response.references, seen, found)?;
                found.push((name, response.schema));
            }
        }
        Ok(())
    }

    /// Asks each URL in turn until one responds.
    fn get(&self, path: &str) -> Result<Option<Response>> {
        let ask = |url: &str| {
            let mut response = self.agent.get(format!("{url}/{path}")).call()?;
            let body = response.body_mut().with_config().limit(MAX_RESPONSE_BYTES).read_to_vec()?;
            match response.status() {
                StatusCode::NOT_FOUND => Ok(None),
                StatusCode::OK => {
                    serde_json::from_slice(&body).context("its response is no schema")
                }
                status => Err(anyhow!("it answers {status}")),
            }
        };
        let mut failures = Vec::new();
        for (url, host) in &self.urls {
            match ask(url) {
                Err(error) => failures.push(format!("{host}: {error:#}")),
                found => return found,
            }
        }
        Err(anyhow!(failures.join("; ")))
    }
}
