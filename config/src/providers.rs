//! Kafka's `config.providers`, which resolve placeholders such as `${file:/run/secrets:key}`.
//!
//! A placeholder that cannot be resolved is an error. Kafka leaves such a placeholder in place,
//! which makes its text the password.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use regex_lite::{Captures, Regex};

use super::properties::{parse_properties, secret_text};
use super::setting::items;
use super::{Host, Overrides};

pub(super) const KEY: &str = "config.providers";
const PACKAGE: &str = "org.apache.kafka.common.config.provider.";

pub(super) struct Providers<'a> {
    by_name: BTreeMap<String, Provider>,
    placeholder: Regex,
    env: &'a [(String, String)],
    host: &'a dyn Host,
}

enum Provider {
    File(AllowedPaths),
    Directory(AllowedPaths),
    /// `EnvVarConfigProvider`, with its `allowlist.pattern`.
    Env(Regex),
    /// A Java class that Penstock lacks. Declaring one does no harm until a setting uses it.
    Other(String),
}

/// A provider's `allowed.paths`. An empty list allows every path.
struct AllowedPaths(Vec<PathBuf>);

/// A value whose placeholders have been filled in.
#[derive(Default)]
pub(super) struct Resolved {
    pub value: String,
    /// Each text that a provider gave, with the placeholder that it stands in for.
    pub parts: Vec<(String, String)>,
}

/// Whether a key declares or configures providers.
pub(super) fn is_key(key: &str) -> bool {
    key.strip_prefix(KEY).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

impl<'a> Providers<'a> {
    /// Reads the providers' declarations. An error has the key at fault, and the message.
    pub fn new(
        settings: &Overrides,
        env: &'a [(String, String)],
        host: &'a dyn Host,
    ) -> Result<Self, (String, String)> {
        let names = items(settings.get(KEY).map_or("", String::as_str));
        let by_name = names.map(|name| Provider::new(name, settings).map(|it| (name.into(), it)));
        // This matches Kafka's placeholder syntax, and also a shell variable that was never
        // expanded.
        let placeholder = Regex::new(r"\$\{(?:([^}]*?):(?:([^}]*?):)?([^}]*?)|[A-Za-z_][\w.]*)\}");
        let placeholder = placeholder.expect("it is valid");
        Ok(Self { by_name: by_name.collect::<Result<_, _>>()?, placeholder, env, host })
    }

    /// Resolves a value's placeholders, but not placeholders within what a provider returns. The
    /// error is a sentence that lacks the setting's name at its start.
    pub fn resolve(&self, written: &str, is_secret: bool) -> Result<Resolved, String> {
        let (mut resolved, mut end) = (Resolved::default(), 0);
        for found in self.placeholder.captures_iter(written) {
            let whole = found.get(0).expect("group 0 is the match");
            let text = self.look_up(&found, is_secret)?;
            resolved.value.extend([&written[end..whole.start()], &text]);
            resolved.parts.push((text, whole.as_str().into()));
            end = whole.end();
        }
        resolved.value = (resolved.value + &written[end..]).trim().into();
        Ok(resolved)
    }

    fn look_up(&self, found: &Captures, is_secret: bool) -> Result<String, String> {
        let part = |index| found.get(index).map_or("", |it| it.as_str());
        let (whole, path, key) = (part(0), part(2), part(3));
        let Some(provider) = self.by_name.get(part(1)) else {
            // What looks like a placeholder in a secret may be a part of the secret.
            let shown = if is_secret { "${...}" } else { whole };
            return Err(format!(
                "has the placeholder {shown}, which names no provider in {KEY}. Declare one, as in \
                 {KEY}=file and {KEY}.file.class={PACKAGE}FileConfigProvider, and write \
                 ${{file:PATH:KEY}}"
            ));
        };
        let read = |path: &Path| {
            self.host.read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
        };
        let look_up = || match provider {
            Provider::File(allowed) => {
                let properties = parse_properties(&read(&allowed.check(path)?)?)
                    .map_err(|error| format!("{path}, line {}: {error}", error.line))?;
                let last = properties.into_iter().rfind(|property| property.key == key);
                last.map(|property| property.value).ok_or(format!("{path} has no key {key}"))
            }
            Provider::Directory(_) if key.contains('/') => Err(format!("{key} is no file name")),
            Provider::Directory(allowed) => {
                Ok(secret_text(&read(&allowed.check(path)?.join(key))?))
            }
            Provider::Env(_) if !path.is_empty() => Err("a variable has no path".into()),
            Provider::Env(allowed) if !allowed.is_match(key) => {
                Err(format!("{key} does not match the provider's allowlist.pattern"))
            }
            Provider::Env(_) => {
                let variable = self.env.iter().find(|(name, _)| name == key);
                variable.map(|it| it.1.clone()).ok_or(format!("the variable {key} is not set"))
            }
            Provider::Other(class) => Err(format!(
                "Penstock cannot run {class}. It has Kafka's FileConfigProvider, \
                 DirectoryConfigProvider and EnvVarConfigProvider"
            )),
        };
        look_up().map_err(|why| format!("has {whole}, which cannot be filled in: {why}"))
    }
}

impl Provider {
    fn new(name: &str, settings: &Overrides) -> Result<Self, (String, String)> {
        let (class_key, prefix) = (format!("{KEY}.{name}.class"), format!("{KEY}.{name}.param."));
        let Some(class) = settings.get(&class_key) else {
            return Err((KEY.into(), format!("{KEY} names {name}, but {class_key} is not set")));
        };
        type Build = fn(Option<&str>) -> Result<Provider, String>;
        let (parameter, build): (_, Build) = match class.strip_prefix(PACKAGE) {
            Some("FileConfigProvider") => {
                ("allowed.paths", |paths| AllowedPaths::new(paths).map(Self::File))
            }
            Some("DirectoryConfigProvider") => {
                ("allowed.paths", |paths| AllowedPaths::new(paths).map(Self::Directory))
            }
            Some("EnvVarConfigProvider") => ("allowlist.pattern", |pattern| {
                let whole = Regex::new(&format!("^(?:{})$", pattern.unwrap_or(".*")));
                whole.map(Self::Env).map_err(|why| format!("is no regular expression: {why}"))
            }),
            _ => return Ok(Self::Other(class.clone())),
        };
        let key = format!("{prefix}{parameter}");
        if let Some(other) = settings.keys().find(|it| it.starts_with(&prefix) && **it != key) {
            let problem = format!("{other} is no parameter of that provider, which has {key}");
            return Err((other.clone(), problem));
        }
        build(settings.get(&key).map(String::as_str))
            .map_err(|why| (key.clone(), format!("{key} {why}")))
    }
}

impl AllowedPaths {
    fn new(list: Option<&str>) -> Result<Self, String> {
        let paths = items(list.unwrap_or_default()).map(|path| match path.starts_with('/') {
            true => Ok(normalized(path)),
            false => Err(format!("cannot have {path:?}: each path must be absolute")),
        });
        paths.collect::<Result<_, _>>().map(Self)
    }

    /// Checks that a path is allowed, and returns the path to read.
    fn check(&self, path: &str) -> Result<PathBuf, String> {
        let normal = normalized(path);
        match self.0.iter().any(|allowed| normal.starts_with(allowed)) {
            _ if path.is_empty() => Err("it names no path".into()),
            _ if self.0.is_empty() => Ok(path.into()),
            true => Ok(normal),
            false => Err(format!("{path} is outside the provider's allowed.paths")),
        }
    }
}

/// Resolves `..`, which could otherwise lead out of an allowed path.
fn normalized(path: &str) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in Path::new(path).components() {
        match component {
            Component::ParentDir => drop(normal.pop()),
            other => normal.push(other),
        }
    }
    normal
}

/// A client's properties with their placeholders filled in, and without the providers' own keys.
pub fn resolve_for_client(
    properties: &Overrides,
    env: &[(String, String)],
    host: &dyn Host,
) -> Result<Overrides, String> {
    let providers = Providers::new(properties, env, host).map_err(|(_, problem)| problem)?;
    let resolve = |(key, value): (&String, &String)| {
        if !super::channel::is_client_key(key) {
            return Ok((key.clone(), value.clone()));
        }
        let resolved = providers.resolve(value, super::broker_table::is_secret(key));
        Ok((key.clone(), resolved.map_err(|why| format!("{key} {why}"))?.value))
    };
    properties.iter().filter(|(key, _)| !is_key(key)).map(resolve).collect()
}
