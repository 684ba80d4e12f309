use std::io;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use penstock_config::{Sasl, SaslCredentials};
use penstock_core::access::{Access, Change, Mechanism, Scram};

use super::server::Exchange;
use super::*;

const USER: &str = "a,b=c";

fn with_realm<T>(test: impl FnOnce(Realm) -> T) -> T {
    let mut access = Access::default();
    for scram in Scram::ALL {
        let salted = scram::salted_password(scram, b"right", b"salt", 4096);
        let credential = Arc::new(scram::credential(scram, &salted, b"salt", 4096));
        access.apply(&Change::Credential(USER.into(), scram, Some(credential)));
    }
    let plain_users = [("listed".into(), "from a file".to_string().into())].into();
    let settings =
        Sasl { mechanisms: Mechanism::ALL.into(), plain_users, session_ms: None, oauth: None };
    test(Realm { settings: &settings, access: &access, pepper: b"pepper", tokens: None })
}

/// The principal, or the cause. `tamper` sees each of the client's tokens.
fn attempt(
    mechanism: Mechanism,
    user: &str,
    password: &str,
    mut tamper: impl FnMut(&mut Vec<u8>),
) -> Result<String, String> {
    let credentials = SaslCredentials {
        mechanism,
        user: user.into(),
        password: password.to_string().into(),
        token_endpoint: None,
    };
    let (mut exchange, mut accepted) = (Exchange::new(mechanism), None);
    let outcome = with_realm(|realm| {
        client::prove(&credentials, |token| {
            let mut token = token.to_vec();
            tamper(&mut token);
            let turn = match exchange.step(&token, realm) {
                SaslStep::Check(check) => check.run(),
                turn => turn,
            };
            match turn {
                SaslStep::Challenge(token) => Ok(token),
                SaslStep::Accepted { principal, token, .. } => {
                    Ok(accepted.insert((principal, token)).1.clone())
                }
                SaslStep::Refused { cause, .. } => Err(io::Error::other(cause)),
                SaslStep::Check(_) => unreachable!(),
            }
        })
    });
    outcome.map(|()| accepted.unwrap().0).map_err(|error| error.to_string())
}

#[test]
fn only_the_right_password_passes_and_an_unknown_user_is_told_no_more() {
    for mechanism in Mechanism::ALL.into_iter().filter(|it| *it != Mechanism::OAuthBearer) {
        let attempt = |user, password| attempt(mechanism, user, password, |_| {});
        assert_eq!(attempt(USER, "right").unwrap(), "User:a,b=c");
        assert_eq!(attempt(USER, "wrong").unwrap_err(), "invalid user name or password");
        assert_eq!(attempt("nobody", "right"), attempt(USER, "wrong"));
        assert_eq!(attempt("listed", "from a file").is_ok(), mechanism == Mechanism::Plain);
        assert!(attempt("listed", "from a fil").is_err());
    }
}

#[test]
fn a_proof_from_another_exchange_or_a_damaged_message_is_refused() {
    let (mechanism, mut recorded) = (Mechanism::Scram(Scram::Sha256), Vec::new());
    attempt(mechanism, USER, "right", |token| recorded.push(token.clone())).unwrap();
    let mut replayed = recorded.iter();
    with_realm(|realm| {
        let mut exchange = Exchange::new(mechanism);
        assert!(matches!(exchange.step(replayed.next().unwrap(), realm), SaslStep::Challenge(_)));
        assert!(matches!(exchange.step(replayed.next().unwrap(), realm), SaslStep::Refused { .. }));
    });
    for size in (0..recorded[1].len()).step_by(9) {
        assert!(attempt(mechanism, USER, "right", |token| token.truncate(size)).is_err());
    }
}

#[test]
fn the_arithmetic_gives_the_example_of_rfc_7677() {
    let salt = BASE64_STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
    let salted = scram::salted_password(Scram::Sha256, b"pencil", &salt, 4096);
    let nonce = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
    let transcript = format!(
        "n=user,r=rOprNGfwEbeRWgbNEkqO,r={nonce},s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096,c=biws,r={nonce}"
    );
    let key = scram::credential(Scram::Sha256, &salted, &salt, 4096).server_key;
    let signature = scram::sign(Scram::Sha256, &key, transcript.as_bytes());
    assert_eq!(BASE64_STANDARD.encode(signature), "6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
}
