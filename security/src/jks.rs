//! Reads Java's JKS key and trust stores.

use bytes::Buf;
use pkcs8::der::Decode;
use pkcs8::der::asn1::AnyRef;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA1_OUTPUT_LEN, digest};

pub(crate) const MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];
/// JKS hashes this constant between the password and the contents.
const WHITENER: &[u8] = b"Mighty Aphrodite";

#[derive(Default)]
pub(crate) struct Jks {
    pub keys: Vec<KeyEntry>,
    pub trusted: Vec<Vec<u8>>,
}

pub(crate) struct KeyEntry {
    encrypted: Vec<u8>,
    /// The certificate chain, with the key's own certificate first.
    pub chain: Vec<Vec<u8>>,
}

pub(crate) enum Fault {
    Damaged,
    WrongPassword,
}

/// The SHA-1 of the password in UTF-16, followed by `rest`.
fn hash(password: &str, rest: &[&[u8]]) -> Vec<u8> {
    let mut input: Vec<_> = password.encode_utf16().flat_map(u16::to_be_bytes).collect();
    input.extend(rest.concat());
    digest(&SHA1_FOR_LEGACY_USE_ONLY, &input).as_ref().into()
}

impl Jks {
    /// Reads a store. As in Java, the checksum is not verified if the password is empty.
    pub fn read(file: &[u8], password: &str) -> Result<Self, Fault> {
        let (contents, sum) = file.split_last_chunk::<SHA1_OUTPUT_LEN>().ok_or(Fault::Damaged)?;
        let store = Self::parse(contents).ok_or(Fault::Damaged)?;
        match password.is_empty() || hash(password, &[WHITENER, contents]) == sum {
            true => Ok(store),
            false => Err(Fault::WrongPassword),
        }
    }

    fn parse(contents: &[u8]) -> Option<Self> {
        fn skip_text(input: &mut &[u8]) -> Option<()> {
            let size = input.try_get_u16().ok()?;
            input.split_off(..size.into()).map(drop)
        }
        fn sized(input: &mut &[u8]) -> Option<Vec<u8>> {
            let size = input.try_get_u32().ok()?;
            input.split_off(..size as usize).map(Vec::from)
        }
        let (input, mut store) = (&mut contents.strip_prefix(&MAGIC)?, Self::default());
        let version = input.try_get_u32().ok().filter(|version| [1, 2].contains(version))?;
        let certificate = |input: &mut &[u8]| {
            // From version 2, a certificate has its type, which is always X.509.
            if version == 2 {
                skip_text(input)?;
            }
            sized(input)
        };
        for _ in 0..input.try_get_u32().ok()? {
            let kind = input.try_get_u32().ok()?;
            // Skip the alias and the creation time.
            skip_text(input)?;
            input.try_get_u64().ok()?;
            match kind {
                1 => {
                    let (encrypted, count) = (sized(input)?, input.try_get_u32().ok()?);
                    let chain = (0..count).map(|_| certificate(input)).collect::<Option<_>>()?;
                    store.keys.push(KeyEntry { encrypted, chain });
                }
                2 => store.trusted.push(certificate(input)?),
                _ => return None,
            }
        }
        input.is_empty().then_some(store)
    }
}

impl KeyEntry {
    /// Returns the key in PKCS#8, if the password is right. JKS stores the key between a salt and a
    /// checksum, XORed with a stream in which each block is the hash of the block before.
    pub fn decrypt(&self, password: &str) -> Option<Vec<u8>> {
        let fields = Vec::<AnyRef>::from_der(&self.encrypted).ok()?;
        let (salt, rest) = fields.get(1)?.value().split_first_chunk::<SHA1_OUTPUT_LEN>()?;
        let (encrypted, sum) = rest.split_last_chunk::<SHA1_OUTPUT_LEN>()?;
        let blocks = std::iter::successors(Some(salt.to_vec()), |it| Some(hash(password, &[it])));
        let stream = blocks.skip(1).flatten();
        let key: Vec<_> = encrypted.iter().zip(stream).map(|(byte, mask)| byte ^ mask).collect();
        (hash(password, &[&key]) == sum).then_some(key)
    }
}
