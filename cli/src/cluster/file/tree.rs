//! A YAML document as a tree whose nodes know their lines. A scalar stays the text that was typed, so
//! a topic may be named `007` or `no`.

use std::collections::HashMap;
use std::fmt::Display;
use std::rc::Rc;

use anyhow::{Error, Result};
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

use super::at_line;

const MAX_DEPTH: usize = 16;
/// The limit on a document's size once its aliases are expanded. A node counts as `NODE_BYTES` more
/// than its text.
const MAX_EXPANDED_BYTES: usize = 512 << 20;
const NODE_BYTES: usize = 32;
/// The longest string that Kafka's protocol carries.
const MAX_TEXT_BYTES: usize = i16::MAX as usize;
const ODD_SPACE: &str = "it has a no-break or invisible space; use plain spaces";

#[derive(Clone)]
pub struct Node {
    pub line: usize,
    value: Value,
}

#[derive(Clone)]
enum Value {
    Null,
    Text(Rc<str>),
    List(Rc<[Node]>),
    /// Each value has the line of its key.
    Map(Rc<[(Rc<str>, Node)]>),
}

struct Builder<'a> {
    text: &'a str,
    parser: Parser<std::str::Chars<'a>>,
    /// Whether the file had bytes that are not text, which decoding has replaced with U+FFFD.
    is_lossy: bool,
    /// Each anchor's value, and the size of that value.
    anchors: HashMap<usize, (Value, usize)>,
    expanded_bytes: usize,
}

/// Parses a file of one document: UTF-8, or the encoding that a byte order mark names.
pub fn parse(bytes: &[u8]) -> Result<Node> {
    let (text, _, is_lossy) = encoding_rs::UTF_8.decode(bytes);
    // The parser would take a NUL for the end of the file.
    if let Some((before, _)) = text.split_once('\0') {
        let line = before.split('\n').count();
        return Err(at_line(line, "it has a NUL character; save the file as UTF-8 text"));
    }
    let parser = Parser::new_from_str(&text);
    let mut builder =
        Builder { text: &text, parser, is_lossy, anchors: HashMap::new(), expanded_bytes: 0 };
    let mut root = None;
    loop {
        match builder.next()? {
            (Event::StreamEnd, _) => return root.ok_or_else(|| at_line(1, "the file is empty")),
            (Event::StreamStart | Event::DocumentStart | Event::DocumentEnd, _) => {}
            (event, line) => match builder.node(event, line, 0)? {
                Node { value: Value::Null, .. } => {}
                _ if root.is_some() => {
                    return Err(at_line(line, "a second YAML document begins; join the two"));
                }
                node => root = Some(node),
            },
        }
    }
}

impl Builder<'_> {
    fn next(&mut self) -> Result<(Event, usize)> {
        let (event, marker) = self.parser.next_token().map_err(|error| {
            let line = error.marker().line();
            // The parser notices a key whose colon lacks a plain space only on the next line.
            let mut nearby = self.text.lines().zip(1..).take(line).skip(line.saturating_sub(2));
            match nearby.find(|(text, _)| text.contains('\u{a0}')) {
                Some((_, line)) => at_line(line, ODD_SPACE),
                None => at_line(line, format_args!("it is not valid YAML: {}", error.info())),
            }
        })?;
        Ok((event, marker.line()))
    }

    fn node(&mut self, event: Event, line: usize, depth: usize) -> Result<Node> {
        let before = self.expanded_bytes;
        let (value, anchor, tag) = match event {
            _ if depth > MAX_DEPTH => return Err(at_line(line, "it is nested too deeply")),
            Event::Scalar(text, style, anchor, tag) => {
                let is_plain = style == TScalarStyle::Plain && tag.is_none();
                (self.scalar(&text, is_plain, line)?, anchor, tag)
            }
            Event::SequenceStart(anchor, tag) => (self.list(depth)?, anchor, tag),
            Event::MappingStart(anchor, tag) => (self.map(depth)?, anchor, tag),
            Event::Alias(anchor) => {
                let found = self.anchors.get(&anchor).cloned();
                let (value, bytes) =
                    found.ok_or_else(|| at_line(line, "an alias contains itself"))?;
                self.expanded_bytes += bytes;
                (value, 0, None)
            }
            _ => return Err(at_line(line, "it is not valid YAML: a value is missing")),
        };
        if let Some(tag) = tag.filter(|it| !["str", "int", "map", "seq"].contains(&&*it.suffix)) {
            return Err(at_line(line, format_args!("the tag {} has no meaning here", tag.suffix)));
        }
        self.expanded_bytes += NODE_BYTES;
        if self.expanded_bytes > MAX_EXPANDED_BYTES {
            return Err(at_line(line, "the file is too large, with its aliases expanded"));
        }
        if anchor > 0 {
            self.anchors.insert(anchor, (value.clone(), self.expanded_bytes - before));
        }
        Ok(Node { line, value })
    }

    fn scalar(&mut self, text: &str, is_plain: bool, line: usize) -> Result<Value> {
        self.expanded_bytes += text.len();
        if text.len() > MAX_TEXT_BYTES {
            Err(at_line(line, format_args!("a value has over {MAX_TEXT_BYTES} bytes")))
        } else if self.is_lossy && text.contains(char::REPLACEMENT_CHARACTER) {
            Err(at_line(line, "it is not valid UTF-8; save the file as UTF-8"))
        } else if is_plain && ["", "~", "null", "Null", "NULL"].contains(&text) {
            Ok(Value::Null)
        } else if is_plain && text.starts_with(['“', '”', '‘', '’', '„']) {
            Err(at_line(line, "it has typographic quotes; use \" or '"))
        } else if is_plain && (text.trim() != text || text.contains(['\u{feff}', '\u{200b}'])) {
            Err(at_line(line, ODD_SPACE))
        } else {
            Ok(Value::Text(text.into()))
        }
    }

    fn list(&mut self, depth: usize) -> Result<Value> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd, _) => return Ok(Value::List(items.into())),
                (event, line) => items.push(self.node(event, line, depth + 1)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Value> {
        let (mut entries, mut merged, mut lines) = (Vec::new(), Vec::new(), HashMap::new());
        loop {
            let (event, line) = self.next()?;
            let is_merge =
                matches!(&event, Event::Scalar(key, TScalarStyle::Plain, ..) if key == "<<");
            if event == Event::MappingEnd {
                break;
            }
            let Value::Text(key) = self.node(event, line, depth + 1)?.value else {
                return Err(at_line(line, "a key must be text; put it in quotes"));
            };
            let (event, value_line) = self.next()?;
            let node = Node { line, ..self.node(event, value_line, depth + 1)? };
            if let Some(first) = lines.insert(key.clone(), line) {
                return Err(repeated(line, &key, first));
            }
            if is_merge {
                for source in node.one_or_more() {
                    merged.extend_from_slice(source.entries("<<")?);
                }
            } else {
                entries.push((key, node));
            }
        }
        // A mapping's own keys override merged ones, and an earlier merge overrides a later one.
        entries.extend(
            merged.into_iter().filter(|(key, it)| lines.insert(key.clone(), it.line).is_none()),
        );
        Ok(Value::Map(entries.into()))
    }
}

pub fn repeated(line: usize, what: impl Display, first: usize) -> Error {
    at_line(line, format_args!("{what} is given twice, first on line {first}"))
}

impl Node {
    pub fn error(&self, cause: impl Display) -> Error {
        at_line(self.line, cause)
    }

    /// The text of a scalar. Here and below, `what` names the node in an error.
    pub fn text(&self, what: &str) -> Result<&str> {
        match &self.value {
            Value::Text(text) => Ok(text),
            Value::Null => Err(self.error(format_args!("{what} has no value"))),
            _ => Err(self.error(format_args!("{what} must be a single value"))),
        }
    }

    /// The items of a list, or else the node itself.
    pub fn one_or_more(&self) -> &[Node] {
        if let Value::List(items) = &self.value { items } else { std::slice::from_ref(self) }
    }

    pub fn items(&self, what: &str) -> Result<&[Node]> {
        match &self.value {
            Value::List(items) => Ok(items),
            Value::Null => Ok(&[]),
            _ => {
                Err(self.error(format_args!("{what} must be a list, whose items begin with `- `")))
            }
        }
    }

    pub fn entries(&self, what: &str) -> Result<&[(Rc<str>, Node)]> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            Value::Null => Ok(&[]),
            _ => Err(self.error(format_args!("{what} must have lines of the form `key: value`"))),
        }
    }

    /// The values of a mapping that may have only these keys.
    pub fn fields<const N: usize>(
        &self,
        what: &str,
        keys: [&str; N],
    ) -> Result<[Option<&Node>; N]> {
        let mut found = [None; N];
        for (key, node) in self.entries(what)? {
            let Some(index) = keys.iter().position(|known| **known == **key) else {
                let keys = keys.join(", ");
                return Err(
                    node.error(format_args!("{what} has no key {key}; its keys are {keys}"))
                );
            };
            found[index] = Some(node);
        }
        Ok(found)
    }

    /// One of this mapping's [`fields`](Self::fields) that must be there.
    pub fn required<'a>(&self, field: Option<&'a Node>, key: &str) -> Result<&'a Node> {
        field.ok_or_else(|| self.error(format_args!("{key} is missing")))
    }

    /// A whole number in plain digits. A leading zero is refused, as YAML 1.1 reads it as octal.
    pub fn number<T: TryFrom<u64>>(&self, what: &str, min: u64) -> Result<T> {
        self.number_in(self.text(what)?, what, min)
    }

    /// Like [`number`](Self::number), for the text of this node's key.
    pub fn number_in<T: TryFrom<u64>>(&self, text: &str, what: &str, min: u64) -> Result<T> {
        let number = text.parse().ok().filter(|it: &u64| *it >= min && it.to_string() == text);
        let number = number.ok_or_else(|| {
            self.error(format_args!("{what} must be a whole number from {min} up, not {text}"))
        })?;
        T::try_from(number).map_err(|_| self.error(format_args!("{what} is too large: {text}")))
    }
}
