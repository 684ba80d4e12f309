//! Generates the reference tables of `docs/configuration.md`, and tests that the page is up to
//! date.

use super::setting::{Effect, Setting, UNLIMITED, UpdateMode};
use super::{
    broker_table, client_metrics, group_table, groups, ignored_table, security_table, topic_table,
    transactions,
};

const MARKER: &str =
    "<!-- Generated from here on: UPDATE_DOCS=1 cargo test -p penstock-config -->\n";

fn code_list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    names.map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

fn table(title: &str, extra: &str, settings: &[Setting], cell: fn(&Setting) -> String) -> String {
    let mut text = format!("\n## {title}\n\n| Name | Default | Allowed | {extra} | Meaning |\n");
    text.push_str("|---|---|---|---|---|\n");
    for setting in settings {
        let default = match setting.default {
            Some(UNLIMITED) => "no limit".into(),
            other => code_list(other.into_iter()),
        };
        let (allowed, status) = match setting.effect {
            Effect::Supported => (setting.kind.allowed(), ""),
            Effect::Unimplemented => (setting.kind.allowed(), "**No effect yet.** "),
            Effect::Inapplicable => (setting.kind.allowed(), "**No effect.** "),
            Effect::Refused(_) => ("only the default".into(), "**Refused.** "),
        };
        let (name, doc, cell) = (setting.name, setting.doc, cell(setting));
        text.push_str(&format!("| `{name}` | {default} | {allowed} | {cell} | {status}{doc} |\n"));
    }
    text
}

fn reference() -> String {
    let dynamic = |setting: &Setting| {
        if setting.update_mode == UpdateMode::ReadOnly { "" } else { "yes" }.into()
    };
    let synonyms = |setting: &Setting| code_list(setting.synonyms.iter().map(|(name, _)| *name));
    let families = |wanted| {
        let families = ignored_table::FAMILIES.iter().filter(|(_, effect)| *effect == wanted);
        code_list(families.map(|(start, _)| *start))
    };
    let unchecked = format!(
        "\nThe values of the rest are not checked.\n\n\
         - No effect yet: other names that start with {}.\n\
         - No effect: names that start with {}.\n\
         - No effect, being particular to the JVM broker: {}.\n",
        families(Effect::Unimplemented),
        families(Effect::Inapplicable),
        code_list(ignored_table::JVM_ONLY.iter().copied()),
    );
    table("Node settings", "Dynamic", broker_table::SETTINGS, dynamic)
        + &table("Security settings", "Dynamic", security_table::SETTINGS, dynamic)
        + &table("Per-listener security settings", "Dynamic", security_table::BY_LISTENER, dynamic)
        + &table("OAuth settings", "Dynamic", super::oauth::SETTINGS, dynamic)
        + &table("Group settings", "Dynamic", groups::SETTINGS, dynamic)
        + &table("Transaction settings", "Dynamic", transactions::SETTINGS, dynamic)
        + &table("Topic settings", "Broker default", topic_table::SETTINGS, synonyms)
        + &table("Settings of a single group", "Broker default", group_table::SETTINGS, synonyms)
        + &table("Client metrics subscriptions", "Dynamic", client_metrics::SETTINGS, |_| {
            "yes".into()
        })
        + &table("Node settings without effect", "Dynamic", ignored_table::SETTINGS, dynamic)
        + &unchecked
}

#[test]
fn the_reference_page_matches_the_declarations() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/configuration.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (prose, tables) = page.split_once(MARKER).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, [prose, MARKER, &reference()].concat()).unwrap();
    } else {
        assert!(tables == reference(), "run UPDATE_DOCS=1 cargo test -p penstock-config");
    }
}
