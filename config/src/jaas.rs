//! Reads JAAS: the entry in a `sasl.jaas.config`, and the file that Java's
//! `java.security.auth.login.config` names. No error quotes the text, which holds passwords.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use penstock_core::access::Mechanism;

use super::Secret;

const PLAIN: &str = "org.apache.kafka.common.security.plain.PlainLoginModule";
const SCRAM: &str = "org.apache.kafka.common.security.scram.ScramLoginModule";
const OAUTH: &str = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule";
const FLAGS: [&str; 4] = ["required", "requisite", "sufficient", "optional"];

pub(super) type Options = BTreeMap<String, Secret>;

/// One login module with its options, as in `Module required username="a" password="b";`.
pub(super) struct Entry {
    pub module: String,
    pub options: Options,
}

#[derive(PartialEq)]
enum Token {
    /// A word, or a string without its quotes.
    Text(String),
    Mark(char),
}

type Tokens = Peekable<std::vec::IntoIter<Token>>;

pub(super) fn module_for(mechanism: Mechanism) -> &'static str {
    match mechanism {
        Mechanism::Plain => PLAIN,
        Mechanism::Scram(_) => SCRAM,
        Mechanism::OAuthBearer => OAUTH,
    }
}

/// The options of a setting's single JAAS entry, or none if the setting is empty. The error is a
/// sentence that lacks the setting's name at its start.
pub(super) fn options(setting: &str) -> Result<Options, String> {
    let read = || {
        let mut tokens = tokens(setting)?;
        let entry = Entry::read(&mut tokens)?;
        match tokens.next() {
            Some(_) => Err("it goes on after the semicolon that ends its entry"),
            None => Ok(entry),
        }
    };
    match read() {
        _ if setting.trim().is_empty() => Ok(Options::new()),
        Ok(entry) if [PLAIN, SCRAM, OAUTH].contains(&&*entry.module) => Ok(entry.options),
        Ok(_) => Err(format!(
            "names a login module that Penstock lacks: it has {PLAIN}, {SCRAM} and {OAUTH}"
        )),
        Err(why) => Err(format!("is not valid JAAS: {why}")),
    }
}

/// The entries of each section of a file, as in `KafkaServer { ... };`.
pub(super) fn sections(file: &str) -> Result<BTreeMap<String, Vec<Entry>>, &'static str> {
    let (mut tokens, mut sections) = (tokens(file)?, BTreeMap::new());
    while let Some(first) = tokens.next() {
        let (Token::Text(name), Some(Token::Mark('{'))) = (first, tokens.next()) else {
            return Err("a section must begin with its name and a brace, as in KafkaServer {");
        };
        let mut entries = Vec::new();
        while tokens.next_if_eq(&Token::Mark('}')).is_none() {
            entries.push(Entry::read(&mut tokens)?);
        }
        tokens.next_if_eq(&Token::Mark(';'));
        if sections.insert(name, entries).is_some() {
            return Err("two sections have the same name");
        }
    }
    Ok(sections)
}

impl Entry {
    fn read(tokens: &mut Tokens) -> Result<Self, &'static str> {
        let module = match (tokens.next(), tokens.next()) {
            (Some(Token::Text(module)), Some(Token::Text(flag)))
                if FLAGS.contains(&&*flag.to_lowercase()) =>
            {
                module
            }
            _ => return Err("an entry must begin with a login module and a flag such as required"),
        };
        let mut options = Options::new();
        loop {
            let name = match tokens.next() {
                Some(Token::Mark(';')) => return Ok(Self { module, options }),
                Some(Token::Text(name)) => name,
                _ => {
                    return Err(
                        "an entry must end with a semicolon. Outside quotes a slash begins \
                                a comment, and lines that a backslash joins are one line",
                    );
                }
            };
            let (Some(Token::Mark('=')), Some(Token::Text(value))) = (tokens.next(), tokens.next())
            else {
                return Err("each option must be NAME=\"VALUE\"");
            };
            options.insert(name, value.into());
        }
    }

    /// Formats the entry as the value of `sasl.jaas.config`.
    pub fn to_setting(&self) -> String {
        let quoted = |text: &str| {
            let escapes = [("\\", "\\\\"), ("\"", "\\\""), ("\n", "\\n"), ("\r", "\\r")];
            escapes.iter().fold(text.to_string(), |text, (from, to)| text.replace(from, to))
        };
        let options = (self.options.iter())
            .map(|(name, value)| format!(" \"{}\"=\"{}\"", quoted(name), quoted(value.expose())));
        format!("{} required{};", self.module, options.collect::<String>())
    }
}

/// Tokenises JAAS. Comments, quotes and escapes follow Java's `StreamTokenizer`, which Kafka uses.
fn tokens(text: &str) -> Result<Tokens, &'static str> {
    const MARKS: &str = "=;{}";
    let (mut chars, mut tokens) = (text.chars().peekable(), Vec::new());
    while let Some(first) = chars.next() {
        match first {
            '/' if chars.next_if_eq(&'*').is_some() => {
                while chars.next().ok_or("a comment is not closed")? != '*'
                    || chars.next_if_eq(&'/').is_none()
                {}
            }
            '/' => while chars.next_if(|c| !"\r\n".contains(*c)).is_some() {},
            '"' | '\'' => tokens.push(Token::Text(string(first, &mut chars)?)),
            _ if MARKS.contains(first) => tokens.push(Token::Mark(first)),
            _ if first.is_whitespace() || first == '\u{feff}' => {}
            // A word processor's quotes would otherwise become a part of the password.
            '“' | '”' | '‘' | '’' | '„' => {
                return Err("it has curly quotes in place of \"");
            }
            _ => {
                let is_in_word =
                    |c: &char| !(c.is_whitespace() || MARKS.contains(*c) || "/\"'".contains(*c));
                let rest = std::iter::from_fn(|| chars.next_if(is_in_word));
                tokens.push(Token::Text([first].into_iter().chain(rest).collect()));
            }
        }
    }
    Ok(tokens.into_iter().peekable())
}

fn string(quote: char, chars: &mut Peekable<Chars>) -> Result<String, &'static str> {
    const UNCLOSED: &str = "a quote is not closed on its line";
    let mut text = String::new();
    loop {
        text.push(match chars.next().filter(|c| !"\r\n".contains(*c)).ok_or(UNCLOSED)? {
            end if end == quote => return Ok(text),
            '\\' => match chars.next().ok_or(UNCLOSED)? {
                first @ '0'..='7' => {
                    let more = std::iter::from_fn(|| chars.next_if(|c| c.is_digit(8)));
                    let digits = [first].into_iter().chain(more.take(1 + usize::from(first < '4')));
                    digits.fold(0, |code, digit| code * 8 + (digit as u8 - b'0')).into()
                }
                'a' => '\x07',
                'b' => '\x08',
                'f' => '\x0c',
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'v' => '\x0b',
                other => other,
            },
            other => other,
        });
    }
}
