//! What a search asks of a record. A key or a value matches by its bytes or by its decoded JSON.

use bytes::Bytes;
use memchr::memmem::Finder;
use penstock_client::records::Record;
use penstock_schemas::Decoder;

/// A record must meet every condition that is set.
pub(crate) struct Filter<'a> {
    /// The whole key.
    key: Option<&'a str>,
    /// A header's name, and after any `=` its whole value.
    header: Option<&'a str>,
    /// A part of the key, of the value or of a header, in lower case.
    text: Option<Finder<'static>>,
    decoder: Option<&'a Decoder>,
}

impl<'a> Filter<'a> {
    pub fn new([key, header, text]: [Option<&'a str>; 3], decoder: Option<&'a Decoder>) -> Self {
        let text = text.map(|text| Finder::new(&text.to_lowercase()).into_owned());
        Self { key, header, text, decoder }
    }

    pub fn is_empty(&self) -> bool {
        self.key.is_none() && self.header.is_none() && self.text.is_none()
    }

    pub fn matches(&self, record: &Record) -> bool {
        let decoded = |bytes: &Bytes| Some(self.decoder?.decode(bytes)?.ok()?.json);
        let has_key = |wanted: &str| {
            let is_decoded = |json: String| {
                json == wanted || serde_json::from_str::<String>(&json).is_ok_and(|it| it == wanted)
            };
            record
                .key
                .as_ref()
                .is_some_and(|key| key == wanted || decoded(key).is_some_and(is_decoded))
        };
        let has_header = |wanted: &str| {
            let (name, value) =
                wanted.split_once('=').map_or((wanted, None), |(a, b)| (a, Some(b)));
            let has_value = |own: &Option<Bytes>| {
                value.is_none_or(|value| own.as_ref().is_some_and(|it| it == value))
            };
            record.headers.iter().any(|header| header.0 == name && has_value(&header.1))
        };
        let has_text = |finder: &Finder| {
            let is_in = |bytes: &[u8]| match finder.needle().is_ascii() {
                true => finder.find(&bytes.to_ascii_lowercase()).is_some(),
                false => {
                    finder.find(String::from_utf8_lossy(bytes).to_lowercase().as_bytes()).is_some()
                }
            };
            let mut headers =
                record.headers.iter().flat_map(|(name, value)| value.iter().chain([name]));
            let mut fields = record.key.iter().chain(&record.value);
            fields.any(|it| is_in(it) || decoded(it).is_some_and(|json| is_in(json.as_bytes())))
                || headers.any(|it| is_in(it))
        };
        self.key.is_none_or(has_key)
            && self.header.is_none_or(has_header)
            && self.text.as_ref().is_none_or(has_text)
    }
}
