//! The layout of a message, as far as its lengths go.
//!
//! The codec reserves memory for any array length that it reads, so twenty bytes could abort the
//! process. A walk shows first that every element is really there, and that there are not too many.

#[derive(Clone, Copy, Debug)]
pub(crate) enum Field {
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
    /// A tagged field that the codec knows. It ignores the stated size of those, so it must be true.
    Tag(u32, &'static Field),
}

pub(crate) const INT8: Field = Field::Fixed(1);
pub(crate) const INT16: Field = Field::Fixed(2);
pub(crate) const INT32: Field = Field::Fixed(4);
pub(crate) const INT64: Field = Field::Fixed(8);
pub(crate) const UUID: Field = Field::Fixed(16);
pub(crate) const TEXT: Field = Field::Text;

pub(crate) const fn since(version: i16, field: &'static Field) -> Field {
    Field::During(version, i16::MAX, field)
}

pub(crate) const fn until(version: i16, field: &'static Field) -> Field {
    Field::During(0, version, field)
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Fault {
    #[error("a length in it runs past its end")]
    Length,
    #[error("it lists more than {0} items")]
    TooMany(usize),
}

pub(crate) struct Walker<'a> {
    rest: &'a [u8],
    version: i16,
    is_flexible: bool,
    elements: usize,
    max_elements: usize,
}

impl Field {
    #[inline]
    fn at(&self, version: i16) -> Option<&Self> {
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

/// Makes up a message of a shape, so that a test can hold the shape against the codec.
#[cfg(test)]
pub(crate) fn invent(
    field: &Field,
    version: i16,
    is_flexible: bool,
    rng: &mut fastrand::Rng,
) -> Vec<u8> {
    let length = rng.usize(1..4);
    let prefix = |width: usize| match is_flexible {
        true => vec![length as u8 + 1],
        false => length.to_be_bytes()[8 - width..].to_vec(),
    };
    let mut inner = |field: &Field| invent(field, version, is_flexible, rng);
    match field.at(version) {
        // Ones are a valid value of every type, and the default of none.
        Some(Field::Fixed(size)) => vec![1; *size],
        Some(Field::Text) => [prefix(2), vec![b'a'; length]].concat(),
        Some(Field::Maybe(field)) => [vec![1], inner(field)].concat(),
        Some(Field::Blob) => [prefix(4), vec![7; length]].concat(),
        Some(Field::Each(element)) => {
            prefix(4).into_iter().chain((0..length).flat_map(|_| inner(element))).collect()
        }
        Some(Field::Struct(fields)) => {
            let mut bytes: Vec<u8> = fields.iter().flat_map(&mut inner).collect();
            let tags = fields.iter().filter_map(|field| match field.at(version)? {
                Field::Tag(tag, value) => Some((*tag as u8, inner(value))),
                _ => None,
            });
            let tags: Vec<_> = tags.chain([(99, vec![5; length])]).collect();
            if is_flexible {
                bytes.push(tags.len() as u8);
                for (tag, value) in tags {
                    bytes.extend([tag, value.len() as u8].into_iter().chain(value));
                }
            }
            bytes
        }
        Some(Field::Tag(..) | Field::During(..)) | None => Vec::new(),
    }
}
