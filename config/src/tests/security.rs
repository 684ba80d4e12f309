//! Tests that each of Kafka's security settings either takes effect or stops the node from
//! starting.

use std::io;
use std::net::IpAddr;
use std::path::Path;

use super::loading::{COMBINED, Pairs};
use super::*;

const PLAIN: &str = "org.apache.kafka.common.security.plain.PlainLoginModule";
const PROVIDERS: &str = "config.providers=file, dir,env,vault
    config.providers.file.class=org.apache.kafka.common.config.provider.FileConfigProvider
    config.providers.file.param.allowed.paths=/run/a,/run/secrets
    config.providers.dir.class=org.apache.kafka.common.config.provider.DirectoryConfigProvider
    config.providers.dir.param.allowed.paths=/run/secrets/
    config.providers.env.class=org.apache.kafka.common.config.provider.EnvVarConfigProvider
    config.providers.env.param.allowlist.pattern=APP_.*
    config.providers.vault.class=a.Vault
";
/// The listener `MY_USERS` has SASL and TLS.
const USERS: &str = "listeners=MY_USERS://:1,PLAINTEXT://:2,CONTROLLER://:9093
    listener.security.protocol.map=MY_USERS:SASL_SSL,PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
    sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512
    ssl.keystore.location=/own.pem
    ssl.truststore.location=/ca.pem
";

struct Files;

impl Host for Files {
    fn name(&self) -> String {
        "box".into()
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let text = match path.to_str().unwrap() {
            "/run/secrets/all" | "/run/secrets-old/all" => {
                "a=old\r\na=hush-a\r\nb=${env:APP_B}".into()
            }
            "/run/secrets/one" | "/etc/kafka/secrets/creds" => "hush-one\n".into(),
            "/jaas" => format!(
                "KafkaServer {{ {PLAIN} required user_all=\"hush\"; }};\n\
                 my_users.KafkaServer {{\n {PLAIN} required\n // user_gone=\"hush\"\n \
                 user_own=\"hush\\\"\\\\\";\n}};\nClient {{ a.ZooKeeper required; }};"
            ),
            _ => return Err(io::ErrorKind::NotFound.into()),
        };
        Ok(String::into_bytes(text))
    }

    fn addresses(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        let known = (name == "gateway").then(|| vec![[10, 0, 0, 1].into(), [10, 0, 0, 2].into()]);
        known.ok_or(io::ErrorKind::NotFound.into())
    }
}

fn try_with(lines: &str, env: Pairs) -> Result<Loaded, SettingsError> {
    let file = format!("{COMBINED}log.dirs=/data\n{PROVIDERS}{USERS}{lines}");
    let env = Vec::from_iter(overrides(env));
    load(Inputs { file: Some(("f", file.as_bytes())), env: &env, overrides: &[], host: &Files })
}

#[track_caller]
fn users_listener(lines: &str, env: Pairs) -> (Tls, Vec<String>) {
    let Incoming { tls, sasl } = try_with(lines, env).unwrap().config.listeners.remove(0).security;
    let users = sasl.unwrap().plain_users.into_iter();
    (tls.unwrap(), users.map(|(user, password)| format!("{user}:{}", password.expose())).collect())
}

#[track_caller]
fn assert_refused(lines: &str, env: Pairs, words: &str) {
    let error = try_with(lines, env).unwrap_err();
    assert_says(&error.to_string(), words);
    assert!(!format!("{error:?}").to_lowercase().contains("hush"), "{error:?}");
}

fn jaas(options: &str) -> String {
    format!("listener.name.my_users.plain.sasl.jaas.config={PLAIN} required {options}")
}

#[test]
fn each_provider_fills_in_its_placeholders_once() {
    let options = r#"user_a="${file:/run/secrets/all:a}" user_b="${file:/run/x/../secrets/all:b}"
        user_c="<${dir:/run/secrets:one}>" user_d="${env:APP_D}$d{}";"#;
    let (_, users) = users_listener(&jaas(&options.replace('\n', "")), &[("APP_D", "d")]);
    assert_eq!(users, ["a:hush-a", "b:${env:APP_B}", "c:<hush-one>", "d:d$d{}"]);
}

#[test]
fn a_placeholder_that_cannot_be_filled_in_stops_the_start() {
    for (placeholder, words) in [
        ("${hush:/run/secrets/all:a}", "names no provider"),
        ("${HUSH}", "names no provider"),
        ("${file:/run/secrets/all:c}", "has no key c"),
        ("${file:/run/secrets/none:a}", "cannot read /run/secrets/none"),
        ("${file:/run/secrets-old/all:a}", "outside the provider's allowed.paths"),
        ("${file:/run/secrets/../secrets-old/all:a}", "outside the provider's allowed.paths"),
        ("${file:a}", "names no path"),
        ("${dir:/run/secrets:../secrets-old/all}", "is no file name"),
        ("${env:MY_APP_X}", "allowlist.pattern"),
        ("${env:APP_X}", "APP_X is not set"),
        ("${env:/a:APP_X}", "has no path"),
        ("${vault:a:b}", "cannot run a.Vault"),
    ] {
        assert_refused(&format!("ssl.key.password={placeholder}"), &[("MY_APP_X", "hush")], words);
    }
    assert_refused(
        "super.users=User:${other:a}",
        &[],
        "super.users has the placeholder ${other:a}",
    );
    assert_refused("config.providers=none", &[], "config.providers.none.class is not set");
    assert_refused("config.providers.dir.param.allowed.path=/", &[], "is no parameter");
    assert_refused("config.providers.dir.param.allowed.paths=a", &[], "must be absolute");
    assert_refused("config.providers.env.param.allowlist.pattern=(", &[], "no regular expression");
}

#[test]
fn what_a_provider_gave_is_in_no_error_and_no_description() {
    let secret = "${dir:/run/secrets:one}";
    let acls = "authorizer.class.name=kafka.security.authorizer.AclAuthorizer";
    for key in ["num.partitions", "super.users", "inter.broker.listener.name"] {
        assert_refused(&format!("{acls}\n{key}={secret}"), &[], secret);
    }
    let lines =
        format!("broker.rack={secret}\nssl.key.password={secret}\nnum.partitions=${{env:APP_N}}");
    let (config, none) = (try_with(&lines, &[("APP_N", "7")]).unwrap().config, &Overrides::new());
    assert_eq!(
        (config.rack.as_deref(), ClusterConfig::read(config.file()).num_partitions),
        (Some("hush-one"), 7)
    );
    let described = Layers { node: none, cluster: none, file: config.file() }.describe_broker();
    assert!(!format!("{described:?}").contains("hush"));
}

#[test]
fn jaas_is_read_as_java_reads_it() {
    for (options, expected) in [
        (r#"/* user_a="x" **/ user_b="y";"#, "b:y"),
        (r#"// user_a="x"\n user_b=y; // user_c="z""#, "b:y"),
        (r#"/ user_a="x"\n user_b = 'y' ;"#, "b:y"),
        (r#"user_b="// /* ; \\" \\101\\t";"#, "b:// /* ; \" A\t"),
        (r#"note="user_a='x'" "user_b c"="y";"#, "b c:y"),
    ] {
        assert_eq!(users_listener(&jaas(options), &[]).1, [expected], "{options}");
    }
    for (options, words) in [
        (r#"// user_a="hush" user_b="hush";"#, "must end with a semicolon"),
        (r#"user_a="hush"; user_b="hush";"#, "goes on after the semicolon"),
        (r#"# user_a="hush";"#, "NAME=\"VALUE\""),
        (r#"user_a="hush;"#, "quote is not closed"),
        (r#"/* user_a="hush";"#, "comment is not closed"),
        ("user_a=“hush”;", "curly quotes"),
    ] {
        assert_refused(&jaas(options), &[], words);
    }
    assert_refused("sasl.jaas.config=a.Ldap required user_a=hush;", &[], "login module that");
}

#[test]
fn a_jaas_file_gives_what_the_settings_do_not() {
    let flag = [("KAFKA_OPTS", "-Xmx1g -Djava.security.auth.login.config=/jaas")];
    assert_eq!(users_listener("", &flag).1, ["own:hush\"\\"]);
    assert_eq!(users_listener(&jaas("user_a=b;"), &flag).1, ["a:b"]);
    let renamed = "listeners=SASL_SSL://:1,PLAINTEXT://:2,CONTROLLER://:9093
        listener.security.protocol.map=SASL_SSL:SASL_SSL,PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT";
    assert_eq!(users_listener(renamed, &flag).1, ["all:hush"]);
    let absent = [("KAFKA_OPTS", "-Djava.security.auth.login.config=/none")];
    assert_refused("", &absent, "variable KAFKA_OPTS: cannot use the JAAS file /none");
}

#[test]
fn the_variables_of_the_usual_images_set_up_tls() {
    let apache = [
        ("KAFKA_SSL_KEYSTORE_FILENAME", "key.jks"),
        ("KAFKA_SSL_KEYSTORE_CREDENTIALS", "creds"),
        ("KAFKA_SSL_KEY_CREDENTIALS", "creds"),
        ("KAFKA_SSL_TRUSTSTORE_FILENAME", "trust.jks"),
        ("KAFKA_SSL_TRUSTSTORE_CREDENTIALS", "creds"),
    ];
    let bitnami = [
        ("KAFKA_CFG_SSL_KEYSTORE_LOCATION", "/etc/kafka/secrets/key.jks"),
        ("KAFKA_SSL_KEYSTORE_LOCATION", "/weaker"),
        ("KAFKA_TLS_TRUSTSTORE_FILE", "/etc/kafka/secrets/trust.jks"),
        ("KAFKA_CERTIFICATE_PASSWORD_FILE", "/run/secrets/one"),
        ("KAFKA_TLS_TYPE", "JKS"),
    ];
    for env in [apache, bitnami] {
        let (Tls { keystore, truststore, key_password, .. }, _) = users_listener("", &env);
        assert_eq!(keystore.location.unwrap(), Path::new("/etc/kafka/secrets/key.jks"));
        assert_eq!(truststore.location.unwrap(), Path::new("/etc/kafka/secrets/trust.jks"));
        let passwords = [keystore.password, truststore.password, key_password];
        assert!(passwords.iter().all(|password| password.expose() == "hush-one"));
    }
}

#[test]
fn client_certificates_are_asked_for_however_that_is_spelled() {
    let map = "MY_USERS:SSL,PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT";
    let client_auth = |env: Pairs| {
        let loaded = try_with(&format!("listener.security.protocol.map={map}"), env);
        loaded.unwrap().config.listeners.remove(0).security.tls.unwrap().client_auth
    };
    assert_eq!(client_auth(&[]), ClientAuth::None);
    for variable in [
        ("KAFKA_LISTENER_NAME_MY__USERS_SSL_CLIENT_AUTH", "required"),
        ("KAFKA_LISTENER_NAME_MY_USERS_SSL_CLIENT_AUTH", "required"),
        ("KAFKA_CFG_SSL_CLIENT_AUTH", "required"),
        ("KAFKA_TLS_CLIENT_AUTH", "required"),
        ("KAFKA_TLS_MY_USERS_CLIENT_AUTH", "required"),
        ("KAFKA_CFG_LISTENER_SECURITY_PROTOCOL_MAP", map),
    ] {
        assert_eq!(client_auth(&[variable]), ClientAuth::Required, "{variable:?}");
    }
}

#[test]
fn a_security_setting_that_cannot_be_enforced_stops_the_start() {
    const MAP: &str = "listener.security.protocol.map";
    for (lines, words) in [
        (&*format!("{MAP}=MY_USERS:SSL,PLAINTEXT:PLAINTEXT"), "CONTROLLER, which has no protocol"),
        (&format!("{MAP}=MY_USERS:SSL,MY_USERS:PLAINTEXT"), "each name once"),
        ("authorizer.class=a.B", "did you mean authorizer.class.name?"),
        ("Authorizer.Class.Name=a.B", "did you mean authorizer.class.name?"),
        ("ssl.client.authentication=required", "did you mean ssl.client.auth?"),
        ("listener.name.my_users.ssl.clinet.auth=required", "did you mean ssl.client.auth?"),
        ("listeners.name.my_users.ssl.client.auth=required", "listener.name.NAME.ssl.client.auth?"),
        ("listener.name.my_users.ssl.truststore.certificates=hush", "are both set"),
        ("listener.name.my_users.ssl.engine.factory.class=a.B", "cannot run Java classes"),
        ("listener.name.my_users.plain.sasl.server.callback.handler.class=a.B", "Java classes"),
        ("ssl.trustmanager.algorithm=Spiffe", "cannot run Java classes"),
        ("security.providers=a.B", "cannot run Java classes"),
        (
            "inter.broker.listener.name=PLAINTEXT\nsecurity.inter.broker.protocol=SSL",
            "speaks PLAINTEXT",
        ),
    ] {
        assert_refused(lines, &[], words);
    }
    for (variable, value, words) in [
        ("KAFKA_CLIENT_PASSWORDS", "hush", "variable KAFKA_CLIENT_PASSWORDS: Penstock makes no"),
        ("KAFKA_CONTROLLER_PASSWORD_FILE", "/run/secrets/one", "makes no users"),
        ("KAFKA_TLS_INTER_BROKER_AUTH", "required", "TLS may depend on it"),
        ("KAFKA_SSL_KEY_CREDENTIALS", "none", "cannot read /etc/kafka/secrets/none"),
        ("KAFKA_OPTS", "-Dcom.sun.net.ssl.checkRevocation=true", "cannot enforce"),
    ] {
        assert_refused("", &[(variable, value)], words);
    }
}

#[test]
fn a_limit_for_a_host_name_holds_for_each_of_its_addresses() {
    const KEY: &str = "max.connections.per.ip.overrides";
    let config = try_with(&format!("{KEY}=gateway:5,[::1]:6"), &[]).unwrap().config;
    let none = &Overrides::new();
    let limits = Layers { node: none, cluster: none, file: config.file() }.dynamic().address_limits;
    assert_eq!(format!("{limits:?}"), "{10.0.0.1: 5, 10.0.0.2: 5, ::1: 6}");
    assert_refused(&format!("{KEY}=nowhere:5"), &[], "nowhere, which has no address");
    let dynamic = validate_broker_overrides(&overrides(&[(KEY, "gateway:5")]), true);
    assert_says(&dynamic.unwrap_err().message, "only IP addresses");
}
