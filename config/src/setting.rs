//! The declaration of one setting, and the check of a value against it.

use std::str::FromStr;

pub(super) const INT: i64 = i32::MAX as i64;
pub(super) const LONG: i64 = i64::MAX;
pub(super) const UNLIMITED: &str = "9223372036854775807";
pub(super) const NO_PLUGINS: Effect =
    Effect::Refused("Penstock cannot run Java classes, so it would not be enforced");

#[derive(Clone, Copy, Debug)]
pub(super) struct Setting {
    pub name: &'static str,
    pub kind: Kind,
    pub default: Option<&'static str>,
    pub doc: &'static str,
    pub effect: Effect,
    pub update_mode: UpdateMode,
    /// For a setting of a topic or a group, the broker settings that give its default, in order of
    /// precedence. Each has the factor that converts it to this setting's unit.
    pub synonyms: &'static [(&'static str, i64)],
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Bool,
    /// `Short`, `Int` and `Long` carry their minimum and maximum.
    Short(i64, i64),
    Int(i64, i64),
    Long(i64, i64),
    Double(f64, f64),
    Text,
    /// A password or key, whose value is never shown.
    Secret,
    OneOf(&'static [&'static str]),
    AnyOf(&'static [&'static str]),
    List,
    /// A value with a syntax of its own: a description of what is allowed, and the test for it.
    Custom(&'static str, fn(&str) -> bool),
    /// Like `Custom`, for a value that DescribeConfigs shows as a string and not as a list.
    CustomText(&'static str, fn(&str) -> bool),
}

/// Whether Penstock acts on a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    Supported,
    /// The setting's feature is not implemented yet.
    Unimplemented,
    /// The setting tunes something that Penstock does not have and does not need.
    Inapplicable,
    /// Ignoring the setting would mislead, so only the default is accepted. The text is the reason.
    Refused(&'static str),
}

/// A broker setting's dynamic update mode, in Kafka's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum UpdateMode {
    ReadOnly,
    PerBroker,
    /// The setting is dynamic, but only for the whole cluster, since all nodes must agree on it.
    ClusterWide,
}

/// A value's type, numbered as in DescribeConfigs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum ValueType {
    Boolean = 1,
    String = 2,
    Int = 3,
    Short = 4,
    Long = 5,
    Double = 6,
    List = 7,
    Password = 9,
}

/// A row of a table. An empty default means that there is none.
pub(super) const fn row(
    effect: Effect,
    name: &'static str,
    kind: Kind,
    default: &'static str,
    doc: &'static str,
) -> Setting {
    let default = if default.is_empty() { None } else { Some(default) };
    Setting { name, kind, default, doc, effect, update_mode: UpdateMode::ReadOnly, synonyms: &[] }
}

impl Setting {
    pub const fn dynamic(self) -> Self {
        Self { update_mode: UpdateMode::PerBroker, ..self }
    }

    pub const fn cluster_wide(self) -> Self {
        Self { update_mode: UpdateMode::ClusterWide, ..self }
    }

    /// Names the broker settings that give the default. For a topic, the first of them is dynamic.
    pub const fn broker(self, synonyms: &'static [(&'static str, i64)]) -> Self {
        Self { synonyms, update_mode: UpdateMode::PerBroker, ..self }
    }

    /// Validates a value. An error names the key, the value and what is allowed.
    pub fn check(&self, value: &str) -> Result<(), String> {
        let (name, value) = (self.name, value.trim());
        if !self.kind.accepts(value) {
            return Err(format!("{name} cannot be {value:?}: it must be {}", self.kind.allowed()));
        }
        match self.effect {
            // Java's two built-in trust managers differ in nothing that Penstock would show.
            _ if (name, value) == ("ssl.trustmanager.algorithm", "SunX509") => Ok(()),
            Effect::Refused(why) if !value.eq_ignore_ascii_case(self.default.unwrap_or("")) => {
                Err(format!("{name} cannot be {value:?}: {why}"))
            }
            _ => Ok(()),
        }
    }
}

impl Kind {
    fn accepts(self, value: &str) -> bool {
        match self {
            Self::Bool => ["true", "false"].iter().any(|word| value.eq_ignore_ascii_case(word)),
            Self::Short(min, max) | Self::Int(min, max) | Self::Long(min, max) => {
                value.parse().is_ok_and(|number| (min..=max).contains(&number))
            }
            Self::Double(min, max) => value.parse().is_ok_and(|n| (min..=max).contains(&n)),
            Self::Text | Self::Secret | Self::List => true,
            Self::OneOf(words) => words.contains(&value),
            Self::AnyOf(words) => items(value).all(|item| words.contains(&item)),
            Self::Custom(_, accepts) | Self::CustomText(_, accepts) => accepts(value),
        }
    }

    /// Describes the allowed values, in words that can follow "it must be".
    pub fn allowed(self) -> String {
        match self {
            Self::Bool => "true or false".into(),
            Self::Long(i64::MIN, LONG) => "a whole number".into(),
            Self::Long(min, LONG) => format!("a whole number, at least {min}"),
            Self::Short(min, max) | Self::Int(min, max) | Self::Long(min, max) => {
                format!("a whole number from {min} to {max}")
            }
            Self::Double(min, f64::MAX) => format!("a number, at least {min}"),
            Self::Double(min, max) => format!("a number from {min} to {max}"),
            Self::Text | Self::Secret => "text".into(),
            Self::OneOf(words) => format!("one of {}", words.join(", ")),
            Self::AnyOf(words) => format!("a list of any of {}", words.join(", ")),
            Self::List => "a list".into(),
            Self::Custom(allowed, _) | Self::CustomText(allowed, _) => allowed.into(),
        }
    }

    pub fn value_type(self) -> ValueType {
        match self {
            Self::Bool => ValueType::Boolean,
            Self::Short(..) => ValueType::Short,
            Self::Int(..) => ValueType::Int,
            Self::Long(..) => ValueType::Long,
            Self::Double(..) => ValueType::Double,
            Self::Text | Self::OneOf(_) | Self::CustomText(..) => ValueType::String,
            Self::Secret => ValueType::Password,
            Self::AnyOf(_) | Self::List | Self::Custom(..) => ValueType::List,
        }
    }
}

/// The members of a comma-separated list.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// A question to append to a message about an unknown `key`, if one of `known` is close to it.
pub(super) fn suggestion<'a>(key: &str, known: impl Iterator<Item = &'a str>) -> String {
    // The edit distance takes quadratic time, and the key may come from the network.
    if key.len() > 100 {
        return String::new();
    }
    let (key, most) = (key.to_lowercase(), (key.len() / 3).max(2));
    let alike = known.filter(|name| name.len().abs_diff(key.len()) <= most);
    match alike.map(|name| (strsim::osa_distance(&key, name), name)).min() {
        Some((distance, name)) if distance <= most => format!("; did you mean {name}?"),
        _ => String::new(),
    }
}

/// Typed access to values that have passed their checks.
pub(super) trait Values {
    fn text(&self, name: &str) -> Option<String>;

    /// Parses a value. Returns `None` if there is no value, or if it is negative and `T` is
    /// unsigned.
    fn optional<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    fn get<T: FromStr + Default>(&self, name: &str) -> T {
        self.optional(name).unwrap_or_default()
    }

    fn flag(&self, name: &str) -> bool {
        self.text(name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    fn list(&self, name: &str) -> Vec<String> {
        items(&self.text(name).unwrap_or_default()).map(String::from).collect()
    }
}

/// Settings that do not fit together: the key to point at, and the message.
pub(super) type Conflict = (&'static str, String);
