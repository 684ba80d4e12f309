//! Avro to JSON. A union is its value alone, a decimal is a string of its digits, and bytes are base64.

use anyhow::{Result, ensure};
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::schema::{NamesRef, ResolvedSchema};
use apache_avro::types::Value;
use apache_avro::{BigDecimal, Schema as Type};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value as Json;

use crate::registry::Source;

/// The most memory that a value's lengths may claim.
const MAX_ALLOCATION_BYTES: usize = 64 << 20;
/// Writing a decimal's digits takes time by the square of its length.
const MAX_DECIMAL_BYTES: usize = 1 << 10;

/// The referenced schemas, and then the schema itself.
pub(crate) struct Schema(Vec<Type>);

impl Schema {
    pub fn compile(source: &Source) -> Result<Self> {
        apache_avro::util::max_allocation_bytes(MAX_ALLOCATION_BYTES);
        let references = source.references.iter().map(|(_, text)| text);
        let (own, mut all) = Type::parse_str_with_list(&source.text, references)?;
        all.push(own);
        Ok(Self(all))
    }

    pub fn decode(&self, mut body: &[u8]) -> Result<String> {
        let own = self.0.last().expect("the schema itself is there");
        let resolved = ResolvedSchema::new_with_schemata(self.0.iter().collect())?;
        let names = resolved.get_names().clone();
        let reader = GenericDatumReader::builder(own).resolved_writer_schemata(resolved).build()?;
        // Confluent's serializer writes a value of the type `bytes` without its length.
        let value = match own {
            Type::Bytes => Value::Bytes(std::mem::take(&mut body).into()),
            _ => reader.read_value(&mut body)?,
        };
        ensure!(body.is_empty(), "bytes are left after the value");
        Ok(to_json(value, own, &names)?.to_string())
    }
}

fn to_json(value: Value, of: &Type, names: &NamesRef) -> Result<Json> {
    Ok(match (value, of) {
        (value, Type::Ref { name }) if names.contains_key(name) => {
            to_json(value, names[name], names)?
        }
        (Value::Union(index, value), Type::Union(union)) => {
            to_json(*value, &union.variants()[index as usize], names)?
        }
        (Value::Record(fields), Type::Record(record)) => {
            let fields = fields.into_iter().zip(&record.fields);
            let fields = fields
                .map(|((name, value), field)| Ok((name, to_json(value, &field.schema, names)?)));
            Json::Object(fields.collect::<Result<_>>()?)
        }
        (Value::Array(items), Type::Array(array)) => Json::Array(
            items.into_iter().map(|it| to_json(it, &array.items, names)).collect::<Result<_>>()?,
        ),
        (Value::Map(entries), Type::Map(map)) => {
            let entries =
                entries.into_iter().map(|(key, it)| Ok((key, to_json(it, &map.types, names)?)));
            let mut entries: serde_json::Map<_, _> = entries.collect::<Result<_>>()?;
            entries.sort_keys();
            Json::Object(entries)
        }
        (Value::Decimal(digits), Type::Decimal(decimal)) => {
            ensure!(Vec::try_from(&digits)?.len() <= MAX_DECIMAL_BYTES, "a decimal is too long");
            BigDecimal::new(digits.into(), decimal.scale.try_into()?).to_string().into()
        }
        (Value::Bytes(bytes) | Value::Fixed(_, bytes), _) => BASE64_STANDARD.encode(bytes).into(),
        // Going through text keeps a float as short as it was written.
        (Value::Float(number), _) => {
            serde_json::from_str(&number.to_string()).unwrap_or(number.to_string().into())
        }
        (Value::Double(number), _) if !number.is_finite() => number.to_string().into(),
        (value, _) => value.try_into()?,
    })
}
