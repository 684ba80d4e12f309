//! Writes YAML with one fact on each line, so that a diff of two exports is easy to read.

use std::fmt::Write;

use serde_json::{Map, Value};

/// YAML reads a key of over 1,024 characters only after a question mark.
const MAX_IMPLICIT_KEY_BYTES: usize = 1000;
/// The words that YAML 1.1 or 1.2 reads as something other than text.
const KEYWORDS: [&str; 9] = ["null", "true", "false", "yes", "no", "on", "off", "y", "n"];

pub fn to_yaml(document: &Map<String, Value>) -> String {
    let mut out = String::new();
    block(document, "", &mut out);
    out
}

fn block(entries: &Map<String, Value>, indent: &str, out: &mut String) {
    for (key, value) in entries {
        let _ = match scalar(key) {
            key if key.len() > MAX_IMPLICIT_KEY_BYTES => write!(out, "{indent}? {key}\n{indent}:"),
            key => write!(out, "{indent}{key}:"),
        };
        match value {
            Value::Object(entries) if !entries.is_empty() => {
                out.push('\n');
                block(entries, &format!("{indent}  "), out);
            }
            Value::Array(items) if !items.is_empty() => {
                out.push('\n');
                out.extend(items.iter().map(|item| format!("{indent}  - {}\n", flow(item))));
            }
            _ => out.push_str(&format!(" {}\n", flow(value))),
        }
    }
}

fn flow(value: &Value) -> String {
    match value {
        Value::String(text) => scalar(text),
        Value::Object(entries) => {
            let entries = entries.iter().map(|(key, it)| format!("{}: {}", scalar(key), flow(it)));
            format!("{{{}}}", Vec::from_iter(entries).join(", "))
        }
        other => other.to_string(),
    }
}

/// Leaves a name or a whole number bare, and quotes all else. Characters that a terminal or an editor
/// would act on or hide are escaped.
fn scalar(text: &str) -> String {
    let is_name = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        && !KEYWORDS.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_name || text.parse().is_ok_and(|number: i64| number.to_string() == text) {
        return text.into();
    }
    let escaped = text.chars().map(|c| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if c == ' ' || c.is_ascii_graphic() || c.is_alphanumeric() => c.into(),
        '\0'..='\u{ffff}' => format!("\\u{:04x}", u32::from(c)),
        _ => format!("\\U{:08x}", u32::from(c)),
    });
    format!("\"{}\"", String::from_iter(escaped))
}
