//! Protobuf to JSON, by Protobuf's own JSON mapping with the fields' names as they are declared.

use std::collections::HashMap;
use std::io::{self, Write};

use anyhow::{Context, Result};
use integer_encoding::VarIntReader;
use prost_reflect::{DynamicMessage, FileDescriptor, MessageDescriptor, SerializeOptions};
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};

use crate::registry::Source;

const OWN_FILE: &str = "penstock-registry-schema.proto";
/// The decoder bounds how deep messages nest, but it counts anew inside each `Any`.
const MAX_DEPTH: usize = 64;
/// An empty message takes two bytes, and its JSON has every field.
const MAX_JSON_BYTES: usize = 64 << 20;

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

/// Compact JSON that fails beyond `MAX_DEPTH`. The number is the depth so far.
struct Shallow(usize);

impl serde_json::ser::Formatter for Shallow {
    fn begin_object<W: ?Sized + Write>(&mut self, json: &mut W) -> io::Result<()> {
        self.0 += 1;
        if self.0 > MAX_DEPTH {
            return Err(io::Error::other(format!("it nests over {MAX_DEPTH} levels deep")));
        }
        json.write_all(b"{")
    }

    fn end_object<W: ?Sized + Write>(&mut self, json: &mut W) -> io::Result<()> {
        self.0 -= 1;
        json.write_all(b"}")
    }
}

/// A buffer that fails beyond `MAX_JSON_BYTES`.
struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_JSON_BYTES {
            return Err(io::Error::other(format!("its JSON is over {} MiB", MAX_JSON_BYTES >> 20)));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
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
        let message = DynamicMessage::decode(descriptor, body)?;
        let mut json = serde_json::Serializer::with_formatter(Bounded(Vec::new()), Shallow(0));
        let options = SerializeOptions::new().use_proto_field_name(true).skip_default_fields(false);
        message.serialize_with_options(&mut json, &options)?;
        Ok(String::from_utf8(json.into_inner().0)?)
    }

    /// Reads the path to the message's type: a count, and that many indexes of nested messages. An
    /// empty path means the first message.
    fn message(&self, body: &mut &[u8]) -> Option<MessageDescriptor> {
        let mut next = || usize::try_from(body.read_varint::<i32>().ok()?).ok();
        let depth = next()?;
        let outermost = self.0.messages().nth(if depth == 0 { 0 } else { next()? })?;
        // Confluent's indexes do not count the types that the compiler makes for maps. Those of its
        // Python serializer do, which shows only when an index is too large otherwise.
        (1..depth).try_fold(outermost, |outer, _| {
            let (index, is_declared) = (next()?, |it: &MessageDescriptor| !it.is_map_entry());
            let with_maps = || outer.child_messages().nth(index).filter(is_declared);
            outer.child_messages().filter(is_declared).nth(index).or_else(with_maps)
        })
    }
}
