//! The layout of a message, as far as its lengths go.
//!
//! The codec reserves memory for any array length that it reads, so twenty bytes could abort the
//! process. A walk shows first that every element is really there, and that there are not too many.

#[derive(Clone, Copy, Debug)]
pub enum Field {
    Fixed(usize),
    Text,
    Blob,
    /// An array of bare values.
    Each(&'static Field),
    /// A structure, which in flexible versions ends with tagged fields.
    Struct(&'static [Field]),
    /// A byte that is 1 if the field follows.
    Maybe(&'static Field),
    /// Present only from the first version to the second.
    During(i16, i16, &'static Field),
    /// A tagged field that the codec knows. The codec ignores its stated size, so the walk checks it.
    Tag(u32, &'static Field),
}

pub const INT8: Field = Field::Fixed(1);
pub const INT16: Field = Field::Fixed(2);
pub const INT32: Field = Field::Fixed(4);
pub const INT64: Field = Field::Fixed(8);
pub const UUID: Field = Field::Fixed(16);
pub const TEXT: Field = Field::Text;

pub const fn since(version: i16, field: &'static Field) -> Field {
    Field::During(version, i16::MAX, field)
}

pub const fn until(version: i16, field: &'static Field) -> Field {
    Field::During(0, version, field)
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("a length in it runs past its end")]
    Length,
    #[error("it lists more than {0} items")]
    TooMany(usize),
}

pub struct Walker<'a> {
    rest: &'a [u8],
    version: i16,
    is_flexible: bool,
    elements: usize,
    max_elements: usize,
}

impl Field {
    /// The field as it is in `version`, unless that version lacks it.
    #[inline]
    pub fn at(&self, version: i16) -> Option<&Self> {
        let mut field = self;
        while let Self::During(from, to, inner) = field {
            field = (*from..=*to).contains(&version).then_some(inner)?;
        }
        Some(field)
    }
}

impl<'a> Walker<'a> {
    pub fn new(bytes: &'a [u8], version: i16, is_flexible: bool, max_elements: usize) -> Self {
        Self { rest: bytes, version, is_flexible, elements: 0, max_elements }
    }

    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// The part of a request header after the correlation id. Its string is never compact.
    pub fn skip_header(&mut self) -> Result<(), Fault> {
        let client_id = i16::from_be_bytes(self.array()?);
        self.take(client_id.max(0) as usize)?;
        self.walk(&[])
    }

    /// Steps over one structure.
    #[inline]
    pub fn walk(&mut self, fields: &[Field]) -> Result<(), Fault> {
        for field in fields {
            match field.at(self.version) {
                Some(Field::Fixed(size)) => _ = self.take(*size)?,
                Some(field) => self.field(field)?,
                None => {}
            }
        }
        if !self.is_flexible {
            return Ok(());
        }
        let tags = self.varint()? as usize;
        for _ in 0..self.count(tags)? {
            let (tag, size) = (self.varint()?, self.varint()? as usize);
            let end = self.rest.get(size..).ok_or(Fault::Length)?;
            for field in fields {
                if let Some(Field::Tag(known, value)) = field.at(self.version)
                    && *known == tag
                {
                    self.field(value)?;
                    if self.rest.len() != end.len() {
                        return Err(Fault::Length);
                    }
                }
            }
            self.rest = end;
        }
        Ok(())
    }

    fn field(&mut self, field: &Field) -> Result<(), Fault> {
        let size = match field.at(self.version) {
            Some(Field::Fixed(size)) => *size,
            Some(Field::Text) if !self.is_flexible => {
                i16::from_be_bytes(self.array()?).max(0) as usize
            }
            // Java's limit. Replies repeat names, and older versions could not carry more.
            Some(Field::Text) => {
                Some(self.length()?).filter(|size| *size <= 0x7fff).ok_or(Fault::Length)?
            }
            Some(Field::Blob) => self.length()?,
            Some(Field::Each(element)) => {
                let length = self.length()?;
                return (0..self.count(length)?).try_for_each(|_| self.field(element));
            }
            Some(Field::Struct(fields)) => return self.walk(fields),
            Some(Field::Maybe(field)) => {
                return if self.array()? == [1] { self.field(field) } else { Ok(()) };
            }
            Some(Field::Tag(..) | Field::During(..)) | None => 0,
        };
        self.take(size).map(drop)
    }

    fn count(&mut self, elements: usize) -> Result<usize, Fault> {
        self.elements += elements;
        match elements {
            _ if elements > self.rest.len() => Err(Fault::Length),
            _ if self.elements > self.max_elements => Err(Fault::TooMany(self.max_elements)),
            _ => Ok(elements),
        }
    }

    /// Null counts as empty. The codec refuses other negative lengths by itself.
    fn length(&mut self) -> Result<usize, Fault> {
        Ok(match self.is_flexible {
            true => self.varint()?.saturating_sub(1) as usize,
            false => i32::from_be_bytes(self.array()?).max(0) as usize,
        })
    }

    fn varint(&mut self) -> Result<u32, Fault> {
        let mut value = 0u64;
        for shift in (0..35).step_by(7) {
            let [byte] = self.array()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return value.try_into().map_err(|_| Fault::Length);
            }
        }
        Err(Fault::Length)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        Ok(self.take(N)?.try_into().expect("that many were taken"))
    }

    fn take(&mut self, size: usize) -> Result<&'a [u8], Fault> {
        self.rest.split_off(..size).ok_or(Fault::Length)
    }
}
