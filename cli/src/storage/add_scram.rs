//! Parses the value of `--add-scram` as `kafka-storage.sh` does. No error quotes the value, which
//! holds a password.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use penstock_core::access::{Change, Mechanism, Scram};
use penstock_security::sasl::scram;

const FORM: &str = "--add-scram takes SCRAM-SHA-256=[name=NAME,password=SECRET], or SCRAM-SHA-512. \
                    iterations may follow, and salt with saltedpassword may replace the password";

/// Splits a list of `key=value` fields. A value in double quotes may hold commas.
fn fields(mut rest: &str) -> Option<BTreeMap<&str, &str>> {
    let mut fields = BTreeMap::new();
    while !rest.is_empty() {
        let (key, tail) = rest.split_once('=')?;
        let (value, tail) = match tail.strip_prefix('"') {
            Some(quoted) => {
                quoted.split_once("\",").or(quoted.strip_suffix('"').map(|it| (it, "")))?
            }
            None => tail.split_once(',').unwrap_or((tail, "")),
        };
        fields.insert(key.trim(), value);
        rest = tail;
    }
    Some(fields)
}

pub(super) fn parse(text: &str) -> Result<Change> {
    let (mechanism, list) = text.trim().split_once('=').context(FORM)?;
    let Some(Mechanism::Scram(scram)) = Mechanism::named(mechanism) else { bail!(FORM) };
    let mut fields =
        list.strip_prefix('[').and_then(|it| fields(it.strip_suffix(']')?)).context(FORM)?;
    let name = fields.remove("name").filter(|it| !it.is_empty()).context(FORM)?;
    let password = fields.remove("password");
    let (min, max) = Scram::ITERATIONS.into_inner();
    let iterations = fields.remove("iterations").map_or(Some(min), |it| it.parse().ok());
    let iterations = iterations
        .filter(|count| (min..=max).contains(count))
        .with_context(|| format!("the iterations of --add-scram must be from {min} to {max}"))?;
    let mut binary = |key| {
        let decoded = fields.remove(key).map(|text| BASE64_STANDARD.decode(text)).transpose();
        decoded.ok().with_context(|| format!("the {key} of --add-scram must be base64"))
    };
    let (salt, salted) = match (password, binary("salt")?, binary("saltedpassword")?) {
        (Some(password), salt, None) if !password.is_empty() => {
            let salt = salt.unwrap_or_else(|| scram::random_text().into());
            let salted = scram::salted_password(scram, password.as_bytes(), &salt, iterations);
            (salt, salted)
        }
        (None, Some(salt), Some(salted)) if salted.len() == scram::key_bytes(scram) => {
            (salt, salted)
        }
        _ => bail!(FORM),
    };
    ensure!(fields.is_empty(), FORM);
    let credential = scram::credential(scram, &salted, &salt, iterations);
    Ok(Change::Credential(name.into(), scram, Some(Arc::new(credential))))
}
