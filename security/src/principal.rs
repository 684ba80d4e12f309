//! Maps an mTLS client certificate's subject to a principal, by `ssl.principal.mapping.rules`.

use regex_lite::Regex;
use x509_parser::asn1_rs::{Tag, ToDer};
use x509_parser::prelude::{AttributeTypeAndValue, FromDer, X509Certificate};

/// The attributes that RFC 2253 has names for.
const KEYWORDS: [(&str, &str); 9] = [
    ("2.5.4.3", "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.25", "DC"),
    ("0.9.2342.19200300.100.1.1", "UID"),
];

#[derive(Debug)]
pub struct Mapper(Vec<Rule>);

#[derive(Debug)]
struct Rule {
    pattern: Regex,
    replacement: String,
    recase: fn(&str) -> String,
}

impl Mapper {
    /// Takes a list of `RULE:PATTERN/REPLACEMENT/[L|U]` and `DEFAULT`.
    pub fn new(rules: &str) -> Result<Self, String> {
        const PART: &str = r"((?:\\.|[^\\/])*)";
        let grammar = Regex::new(&format!(r"^\s*(?:DEFAULT|RULE:{PART}/{PART}/([LU]?))\s*(?:,|$)"));
        let (grammar, group) =
            (grammar.expect("it is valid"), Regex::new(r"\$(\d)|\\(.)").expect("it is valid"));
        let (mut rest, mut parsed) =
            (if rules.trim().is_empty() { "DEFAULT" } else { rules.trim() }, Vec::new());
        while !rest.is_empty() {
            let refusal = |why: &dyn std::fmt::Display| {
                format!("ssl.principal.mapping.rules cannot have {rest:?}: {why}")
            };
            let rule = grammar
                .captures(rest)
                .ok_or_else(|| refusal(&"each must be RULE:PATTERN/REPLACEMENT/ or DEFAULT"))?;
            let part = |index, default| rule.get(index).map_or(default, |it| it.as_str());
            // Translate Java's `$1` and `\x` to the replacement syntax of `regex_lite`.
            let respell = |found: &regex_lite::Captures| match found.get(1) {
                Some(number) => format!("${{{}}}", number.as_str()),
                None => found[2].replace('$', "$$"),
            };
            parsed.push(Rule {
                pattern: Regex::new(&format!("^(?:{})$", part(1, "(?s:.*)")))
                    .map_err(|error| refusal(&error))?,
                replacement: group.replace_all(part(2, "$0"), respell).into(),
                recase: match part(3, "") {
                    "L" => str::to_lowercase,
                    "U" => str::to_uppercase,
                    _ => str::to_owned,
                },
            });
            rest = &rest[rule[0].len()..];
        }
        Ok(Self(parsed))
    }

    /// The principal of a verified certificate, such as `User:alice`.
    pub fn principal(&self, certificate: &[u8]) -> Result<String, String> {
        let (_, certificate) = X509Certificate::from_der(certificate)
            .map_err(|_| "its certificate has no readable subject")?;
        let parts = certificate.subject().iter();
        let mut parts: Vec<_> =
            parts.map(|part| part.iter().map(attribute).collect::<Vec<_>>().join("+")).collect();
        parts.reverse();
        self.map(&parts.join(",")).map(|user| format!("User:{user}"))
    }

    fn map(&self, subject: &str) -> Result<String, String> {
        let rule = self.0.iter().find(|rule| rule.pattern.is_match(subject));
        let rule = rule.ok_or_else(|| {
            format!("no rule of ssl.principal.mapping.rules fits its certificate, {subject:?}")
        })?;
        Ok((rule.recase)(&rule.pattern.replace(subject, &rule.replacement)))
    }
}

/// An attribute's value, if it is a string of any of ASN.1's types.
pub(crate) fn text(attribute: &AttributeTypeAndValue) -> Option<String> {
    let bytes = attribute.attr_value().data;
    match attribute.attr_value().tag() {
        // CAs put Latin-1 in a T61String, and Java reads it as Latin-1.
        Tag::T61String | Tag::GeneralString => {
            Some(bytes.iter().copied().map(char::from).collect())
        }
        Tag::BmpString => {
            let (units, []) = bytes.as_chunks() else { return None };
            String::from_utf16(&Vec::from_iter(units.iter().copied().map(u16::from_be_bytes))).ok()
        }
        Tag::UniversalString => {
            let (units, []) = bytes.as_chunks() else { return None };
            units.iter().map(|unit| char::from_u32(u32::from_be_bytes(*unit))).collect()
        }
        Tag::Utf8String
        | Tag::PrintableString
        | Tag::Ia5String
        | Tag::NumericString
        | Tag::VisibleString => String::from_utf8(bytes.into()).ok(),
        _ => None,
    }
}

/// Formats an attribute as Java does, so that ACLs made for Kafka still match.
fn attribute(attribute: &AttributeTypeAndValue) -> String {
    let id = attribute.attr_type().to_id_string();
    let keyword = KEYWORDS.iter().find(|known| known.0 == id).map(|known| known.1);
    match (keyword, text(attribute)) {
        (Some(keyword), Some(value)) => format!("{keyword}={}", escaped(&value)),
        _ => {
            let bytes = attribute.attr_value().to_der_vec().unwrap_or_default();
            let digits: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            format!("{}=#{digits}", keyword.unwrap_or(&id))
        }
    }
}

fn escaped(value: &str) -> String {
    const BLANKS: [char; 2] = [' ', '\r'];
    let inner =
        value.len() - value.trim_start_matches(BLANKS).len()..value.trim_end_matches(BLANKS).len();
    let escape = |(at, c): (usize, char)| {
        [(",=+<>#;\"\\".contains(c) || !inner.contains(&at)).then_some('\\'), Some(c)]
    };
    value.char_indices().flat_map(escape).flatten().collect::<String>().replace('\0', "\\00")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rule_that_fits_the_whole_subject_names_the_user() {
        let rules =
            r"RULE:^CN=(.*?),OU=Staff.*$/$1/L, RULE:CN=([a-z]{1,9}),OU=(.*?)/$1x@$2\/y/,DEFAULT";
        let mapper = Mapper::new(rules).unwrap();
        assert_eq!(mapper.map("CN=Ingest,OU=Staff,O=A").unwrap(), "ingest");
        assert_eq!(mapper.map("CN=etl,OU=Jobs").unwrap(), "etlx@Jobs/y");
        assert_eq!(mapper.map("O=A,CN=etl,OU=Jobs").unwrap(), "O=A,CN=etl,OU=Jobs");
        assert!(Mapper::new("RULE:CN=a/b/").unwrap().map("CN=ab").unwrap_err().contains("no rule"));
        assert!(Mapper::new("RULE:(/b/").is_err() && Mapper::new("CN=a").is_err());
    }

    #[test]
    fn a_name_reads_the_same_in_each_type_of_string() {
        let common_name = |tag: u8, value: &[u8]| {
            let (id, size) = ([6, 3, 85, 4, 3], value.len() as u8);
            let der = [&[0x30, size + 7][..], &id, &[tag, size], value].concat();
            attribute(&AttributeTypeAndValue::from_der(&der).unwrap().1)
        };
        for (tag, value) in [
            (12, "é_".as_bytes()),
            (20, b"\xe9_"),
            (27, b"\xe9_"),
            (30, b"\0\xe9\0_"),
            (28, b"\0\0\0\xe9\0\0\0_"),
        ] {
            assert_eq!(common_name(tag, value), "CN=é_", "tag {tag}");
        }
        assert_eq!(common_name(22, b"a\0b"), r"CN=a\00b");
        assert_eq!(common_name(12, b"\xe9"), "CN=#0c01e9");
        assert_eq!(common_name(30, b"\0a\0"), "CN=#1e03006100");
    }

    #[test]
    fn a_value_cannot_pass_for_further_attributes() {
        assert_eq!(escaped(" a,OU=Staff b "), r"\ a\,OU\=Staff b\ ");
    }
}
