//! Decodes the keys and values that `consume` prints, if there is a schema registry.

use std::collections::HashSet;

use anyhow::{Result, bail};
use bytes::Bytes;
use penstock_schemas::{Decoder, Failure};

use crate::output::{print_stderr, printable};

/// The most schema ids that get a warning.
const MAX_WARNINGS: usize = 20;

pub struct Decoding {
    decoder: Option<Decoder>,
    warned: HashSet<u32>,
}

impl Decoding {
    pub fn new(registry: Option<&str>) -> Result<Self> {
        Ok(Self { decoder: registry.map(Decoder::new).transpose()?, warned: HashSet::new() })
    }

    /// A key or value as JSON, or `None` if it is to be printed as it is.
    pub fn of(&mut self, bytes: &Option<Bytes>) -> Result<Option<String>> {
        match self.decoder.as_ref().zip(bytes.as_ref()).and_then(|(it, bytes)| it.decode(bytes)) {
            None => Ok(None),
            Some(Ok(decoded)) => Ok(Some(decoded.json)),
            Some(Err(failure @ Failure::Registry(_))) => bail!("{failure}"),
            Some(Err(failure @ Failure::Value { schema_id, .. })) => {
                if self.warned.len() < MAX_WARNINGS && self.warned.insert(schema_id) {
                    let cause = printable(&failure.to_string());
                    print_stderr(&format!("warning: {cause}. Such data is printed as it is"));
                }
                Ok(None)
            }
        }
    }
}
