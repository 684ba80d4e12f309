//! SCRAM's hashes, keys and message attributes.

use std::num::NonZeroU32;

use base64::prelude::{BASE64_STANDARD, Engine};
use penstock_core::access::{Credential, Scram};
use ring::rand::{SecureRandom, SystemRandom};
use ring::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;

fn algorithms(scram: Scram) -> (hmac::Algorithm, pbkdf2::Algorithm) {
    match scram {
        Scram::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
        Scram::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
    }
}

/// The size of a salted password, and of each key derived from it.
pub fn key_bytes(scram: Scram) -> usize {
    algorithms(scram).0.digest_algorithm().output_len()
}

pub(super) fn sign(scram: Scram, key: &[u8], message: &[u8]) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(algorithms(scram).0, key), message).as_ref().into()
}

pub(super) fn hash(scram: Scram, bytes: &[u8]) -> Vec<u8> {
    digest::digest(algorithms(scram).0.digest_algorithm(), bytes).as_ref().into()
}

/// Compares in constant time. Both sides are hashed first, so the timing does not reveal whether
/// their lengths match.
pub(super) fn are_equal(one: &[u8], other: &[u8]) -> bool {
    hash(Scram::Sha256, one).ct_eq(&hash(Scram::Sha256, other)).into()
}

pub(super) fn xor(one: &[u8], other: &[u8]) -> Vec<u8> {
    one.iter().zip(other).map(|(a, b)| a ^ b).collect()
}

/// Random printable text, for a nonce or a salt.
pub fn random_text() -> String {
    let mut bytes = [0; 24];
    SystemRandom::new().fill(&mut bytes).expect("the kernel gives random bytes");
    BASE64_STANDARD.encode(bytes)
}

/// Derives the salted password with PBKDF2, which takes milliseconds by design.
pub fn salted_password(scram: Scram, password: &[u8], salt: &[u8], iterations: u32) -> Vec<u8> {
    let rounds = NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN);
    let mut salted = vec![0; key_bytes(scram)];
    pbkdf2::derive(algorithms(scram).1, rounds, salt, password, &mut salted);
    salted
}

pub(super) fn client_key(scram: Scram, salted: &[u8]) -> Vec<u8> {
    sign(scram, salted, b"Client Key")
}

pub fn credential(scram: Scram, salted: &[u8], salt: &[u8], iterations: u32) -> Credential {
    let (stored_key, server_key) =
        (hash(scram, &client_key(scram, salted)), sign(scram, salted, b"Server Key"));
    Credential { salt: salt.into(), iterations, stored_key, server_key }
}

/// The version that begins the bytes of [`encode_keys`].
const KEYS_FORMAT: u8 = 1;

/// A credential's stored key, server key and salt, as they travel in a tagged field.
pub fn encode_keys(credential: &Credential) -> Vec<u8> {
    let Credential { salt, stored_key, server_key, .. } = credential;
    [&[KEYS_FORMAT][..], stored_key, server_key, salt].concat()
}

/// Reads the bytes of [`encode_keys`]. Returns `None` if they are too few, or of another version.
pub fn decode_keys(scram: Scram, iterations: u32, bytes: &[u8]) -> Option<Credential> {
    let keys = bytes.strip_prefix(&[KEYS_FORMAT])?;
    let (stored_key, rest) = keys.split_at_checked(key_bytes(scram))?;
    let (server_key, salt) = rest.split_at_checked(key_bytes(scram))?;
    let (salt, stored_key, server_key) = (salt.into(), stored_key.into(), server_key.into());
    Some(Credential { salt, iterations, stored_key, server_key })
}

/// The value of one attribute in a message such as `r=nonce,s=salt`.
pub(super) fn attribute<'a>(message: &'a str, name: &str) -> Option<&'a str> {
    message.split(',').find_map(|part| part.strip_prefix(name)?.strip_prefix('='))
}

pub(super) fn binary_attribute(message: &str, name: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(attribute(message, name)?).ok()
}
