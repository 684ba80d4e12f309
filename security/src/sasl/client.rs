//! The client's side of a login. It blocks, and it hashes the password on the calling thread.

use std::io::{self, ErrorKind, Read, Write};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, BufMut};
use penstock_config::Login;
use penstock_core::access::{Mechanism, Scram};

use super::controller;
use super::scram::{self, attribute, binary_attribute};

const MAX_REPLY_BYTES: usize = 64 << 10;
/// More than any broker asks, and too few to hang a client.
const MAX_ITERATIONS: u32 = 1 << 20;
const HANDSHAKE_KEY: i16 = 17;
const AUTHENTICATE_KEY: i16 = 36;

/// How tokens travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// In version 1 of Kafka's SaslHandshake and SaslAuthenticate.
    Broker,
    Controller,
}

fn denied(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, format!("the login failed: {cause}"))
}

fn garbled() -> io::Error {
    denied("the answer is not that of a SASL listener; check security.protocol")
}

/// Gives how long the login lasts, if there is a limit.
pub(crate) fn log_in(
    stream: &mut (impl Read + Write),
    login: &Login,
    dialect: Dialect,
) -> io::Result<Option<Duration>> {
    let mut lifetime_ms = 0;
    let mut ask = |frame: &[u8]| {
        controller::read_reply(&round_trip(stream, frame)?).ok_or_else(garbled)?.map_err(denied)
    };
    if dialect == Dialect::Controller {
        ask(&controller::opening(login.mechanism))?;
        return prove(login, ask).map(|()| None);
    }
    let reply =
        round_trip(stream, &request(HANDSHAKE_KEY, &[], login.mechanism.name().as_bytes()))?;
    read_handshake(&reply, login.mechanism).ok_or_else(garbled)?.map_err(denied)?;
    prove(login, |token| {
        // Its length has 32 bits.
        let reply = round_trip(stream, &request(AUTHENTICATE_KEY, &[0, 0], token))?;
        read_token(&reply, &mut lifetime_ms).ok_or_else(garbled)?.map_err(denied)
    })?;
    Ok((lifetime_ms > 0).then(|| Duration::from_millis(lifetime_ms as u64)))
}

fn round_trip(stream: &mut (impl Read + Write), frame: &[u8]) -> io::Result<Vec<u8>> {
    stream.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat())?;
    stream.flush()?;
    let mut size = [0; 4];
    stream.read_exact(&mut size)?;
    let size = Some(u32::from_be_bytes(size) as usize).filter(|size| *size <= MAX_REPLY_BYTES);
    let mut reply = vec![0; size.ok_or_else(garbled)?];
    stream.read_exact(&mut reply).map(|()| reply)
}

/// Both requests are a header and one field with a length.
fn request(key: i16, padding: &[u8], field: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    frame.put_i16(key);
    frame.put_i16(1);
    frame.put_i32(0);
    frame.put_slice(b"\0\x08penstock");
    frame.put_slice(padding);
    frame.put_u16(field.len() as u16);
    frame.put_slice(field);
    frame
}

fn text(bytes: &mut &[u8]) -> Option<String> {
    let size = bytes.try_get_i16().ok()?.max(0) as usize;
    Some(String::from_utf8_lossy(bytes.split_off(..size)?).into())
}

fn read_handshake(reply: &[u8], asked: Mechanism) -> Option<Result<(), String>> {
    let mut body = reply.get(4..)?;
    let (code, count) = (body.try_get_i16().ok()?, body.try_get_i32().ok()?);
    let enabled = (0..count).map(|_| text(&mut body)).collect::<Option<Vec<_>>>()?;
    Some(match code {
        0 => Ok(()),
        _ if enabled.is_empty() => {
            Err("the listener takes no logins; check security.protocol".into())
        }
        _ => Err(format!("the listener has {}, and not {}", enabled.join(", "), asked.name())),
    })
}

fn read_token(reply: &[u8], lifetime_ms: &mut i64) -> Option<Result<Vec<u8>, String>> {
    let mut body = reply.get(4..)?;
    let (code, cause, size) =
        (body.try_get_i16().ok()?, text(&mut body)?, body.try_get_u32().ok()?);
    let token = body.split_off(..size as usize)?;
    *lifetime_ms = body.try_get_i64().ok()?;
    Some(if code == 0 { Ok(token.into()) } else { Err(cause) })
}

pub(super) fn prove(
    login: &Login,
    mut ask: impl FnMut(&[u8]) -> io::Result<Vec<u8>>,
) -> io::Result<()> {
    let (user, password) = (&login.user, login.password.expose());
    let Mechanism::Scram(scram) = login.mechanism else {
        return ask(format!("\0{user}\0{password}").as_bytes()).map(drop);
    };
    let mut ask =
        |message: String| String::from_utf8(ask(message.as_bytes())?).map_err(|_| garbled());
    let own_nonce = scram::random_text();
    let first = format!("n={},r={own_nonce}", user.replace('=', "=3D").replace(',', "=2C"));
    let challenge = ask(format!("n,,{first}"))?;
    let read = || {
        let iterations = attribute(&challenge, "i")?.parse().ok();
        let iterations = iterations
            .filter(|count| (*Scram::ITERATIONS.start()..=MAX_ITERATIONS).contains(count))?;
        let nonce = attribute(&challenge, "r").filter(|nonce| nonce.starts_with(&own_nonce))?;
        Some((nonce, binary_attribute(&challenge, "s")?, iterations))
    };
    let (nonce, salt, iterations) =
        read().ok_or_else(|| denied("the server's challenge is unsound"))?;
    let salted = scram::salted_password(scram, password.as_bytes(), &salt, iterations);
    let (keys, last) =
        (scram::credential(scram, &salted, &salt, iterations), format!("c=biws,r={nonce}"));
    let sign = |key| scram::sign(scram, key, format!("{first},{challenge},{last}").as_bytes());
    let proof = scram::xor(&scram::client_key(scram, &salted), &sign(&keys.stored_key));
    let answer = ask(format!("{last},p={}", BASE64_STANDARD.encode(proof)))?;
    match binary_attribute(&answer, "v") {
        Some(signature) if scram::are_equal(&signature, &sign(&keys.server_key)) => Ok(()),
        _ => Err(denied("the server does not know this user's credential")),
    }
}
