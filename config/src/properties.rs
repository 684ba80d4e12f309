//! Reads Java's properties format. Comments are never unescaped or checked, so a comment cannot
//! cause an error.

use std::io::{self, Read};

const MAX_FILE_MIB: u64 = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Property {
    /// The line on which the property starts, counted from 1.
    pub line: usize,
    pub key: String,
    /// The value, without surrounding whitespace.
    pub value: String,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct PropertyError {
    pub line: usize,
    cause: &'static str,
}

const BAD_ESCAPE: &str = "\\u must be followed by four hex digits; write a plain backslash as \\\\";
const NOT_UTF_8: &str = "the line is not valid UTF-8; save the file as UTF-8";

/// Reads a properties file or a key store. The size limit rejects a log or a device that was named
/// by mistake.
pub fn read_whole(file: impl Read) -> io::Result<Vec<u8>> {
    let (mut bytes, most) = (Vec::new(), MAX_FILE_MIB << 20);
    if file.take(most + 1).read_to_end(&mut bytes)? as u64 > most {
        return Err(io::Error::other(format!("it is over {MAX_FILE_MIB} MiB long")));
    }
    Ok(bytes)
}

pub fn parse_properties(bytes: &[u8]) -> Result<Vec<Property>, PropertyError> {
    let text = decode(bytes).replace("\r\n", "\n");
    let mut lines = text.split(['\n', '\r']).map(trim_start).zip(1..);
    let mut properties = Vec::new();
    while let Some((mut part, line)) = lines.next() {
        if part.is_empty() || part.starts_with(['#', '!']) {
            continue;
        }
        let mut joined = String::new();
        while let Some(start) = continued(part) {
            joined.push_str(start);
            part = lines.next().map_or("", |(next, _)| next);
        }
        joined.push_str(part);
        if joined.contains(char::REPLACEMENT_CHARACTER) {
            return Err(PropertyError { line, cause: NOT_UTF_8 });
        }
        let (key, value) = split(&joined);
        let (key, value) =
            unescape(key).zip(unescape(value)).ok_or(PropertyError { line, cause: BAD_ESCAPE })?;
        properties.push(Property { line, key, value: value.trim().into() });
    }
    Ok(properties)
}

/// Decodes UTF-8, or the encoding that a byte order mark names. Invalid bytes become U+FFFD.
pub(super) fn decode(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into()
}

/// The text of a file that holds one value, without the line break that editors end it with.
pub(super) fn secret_text(bytes: &[u8]) -> String {
    decode(bytes).trim_end_matches(['\r', '\n']).into()
}

/// Trims leading whitespace. A byte order mark counts as whitespace, since concatenating files
/// leaves one in the middle.
fn trim_start(line: &str) -> &str {
    line.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// The line without its final backslash, if that continues the line. Whitespace after the backslash
/// is allowed.
fn continued(line: &str) -> Option<&str> {
    let line = line.trim_end();
    let backslashes = line.len() - line.trim_end_matches('\\').len();
    (backslashes % 2 == 1).then(|| &line[..line.len() - 1])
}

fn split(line: &str) -> (&str, &str) {
    let mut escaped = false;
    let ends_key = |c: char| {
        let ends = !escaped && (c == '=' || c == ':' || c.is_whitespace());
        escaped = !escaped && c == '\\';
        ends
    };
    let (key, rest) = line.split_at(line.find(ends_key).unwrap_or(line.len()));
    let rest = rest.trim_start();
    (key, rest.strip_prefix(['=', ':']).unwrap_or(rest))
}

fn unescape(text: &str) -> Option<String> {
    // Collect UTF-16 code units, because two `\u` escapes may form a surrogate pair.
    let mut units = Vec::new();
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        let c = match (c, if c == '\\' { chars.next() } else { None }) {
            (_, Some('u')) => {
                let digit = |unit, _| Some(unit << 4 | chars.next()?.to_digit(16)? as u16);
                units.push((0..4).try_fold(0, digit)?);
                continue;
            }
            (_, Some('t')) => '\t',
            (_, Some('n')) => '\n',
            (_, Some('r')) => '\r',
            (_, Some('f')) => '\x0c',
            (_, Some(c)) | (c, None) => c,
        };
        units.extend_from_slice(c.encode_utf16(&mut [0; 2]));
    }
    Some(String::from_utf16_lossy(&units))
}
