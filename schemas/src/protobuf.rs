//! Protobuf to JSON, by Protobuf's own JSON mapping with the fields' names as they are declared.

use std::collections::HashMap;

use anyhow::{Context, Result};
use integer_encoding::VarIntReader;
use prost_reflect::{DynamicMessage, FileDescriptor, MessageDescriptor, SerializeOptions};
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};

use crate::registry::Source;

const OWN_FILE: &str = "penstock-registry-schema.proto";

pub(crate) struct Schema(FileDescriptor);

/// The files that the registry gave, by name. No file is read from the disk.
struct Files(HashMap<String, String>);

impl FileResolver for Files {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        File::from_source(
            name,
            self.0.get(name).ok_or_else(|| protox::Error::file_not_found(name))?,
        )
    }
}

impl Schema {
    pub fn compile(source: Source) -> Result<Self> {
        let mut resolver = ChainFileResolver::new();
        resolver.add(GoogleFileResolver::new());
        resolver.add(Files(
            source.references.into_iter().chain([(OWN_FILE.into(), source.text)]).collect(),
        ));
        let pool =
            protox::Compiler::with_file_resolver(resolver).open_file(OWN_FILE)?.descriptor_pool();
        Ok(Self(pool.get_file_by_name(OWN_FILE).context("it is empty")?))
    }

    pub fn decode(&self, mut body: &[u8]) -> Result<String> {
        let descriptor = self.message(&mut body).context("it names no message of the schema")?;
        let (message, mut json) = (DynamicMessage::decode(descriptor, body)?, Vec::new());
        let options = SerializeOptions::new().use_proto_field_name(true).skip_default_fields(false);
        message.serialize_with_options(&mut serde_json::Serializer::new(&mut json), &options)?;
        Ok(String::from_utf8(json)?)
    }

    /// Reads the path to the message's type: a count, and that many indexes of nested messages. An
    /// empty path means the first message.
    fn message(&self, body: &mut &[u8]) -> Option<MessageDescriptor> {
        let mut next = || usize::try_from(body.read_varint::<i32>().ok()?).ok();
        let depth = next()?;
        let outermost = self.0.messages().nth(if depth == 0 { 0 } else { next()? })?;
        // Confluent's indexes do not count the types that the compiler makes for maps.
        (1..depth).try_fold(outermost, |outer, _| {
            outer.child_messages().filter(|it| !it.is_map_entry()).nth(next()?)
        })
    }
}
