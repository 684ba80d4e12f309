//! Tests loading a node's settings from a file, environment variables and overrides.

use std::path::Path;

use penstock_core::NodeId;
use proptest::prelude::*;

use super::*;

pub(super) const COMBINED: &str = "process.roles=broker,controller
node.id=1
controller.quorum.voters=1@localhost:9093
listeners=PLAINTEXT://:9092,CONTROLLER://:9093
controller.listener.names=CONTROLLER
";

/// What Kafka's sample files set, beside roles and addresses.
const STOCK: &str = "controller.listener.names=CONTROLLER
listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,\
SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL
log.dirs=/tmp/kraft-combined-logs
log.retention.check.interval.ms=300000
log.retention.hours=168
log.segment.bytes=1073741824
num.io.threads=8
num.network.threads=3
num.partitions=1
num.recovery.threads.per.data.dir=1
offsets.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1
share.coordinator.state.topic.replication.factor=1
socket.receive.buffer.bytes=102400
socket.request.max.bytes=104857600
socket.send.buffer.bytes=102400
transaction.state.log.min.isr=1
transaction.state.log.replication.factor=1
";

pub(super) type Pairs<'a> = &'a [(&'a str, &'a str)];

fn load_all(file: Option<&[u8]>, env: Pairs, flags: Pairs) -> Result<Loaded, SettingsError> {
    let [env, flags] = [env, flags].map(|pairs| Vec::from_iter(overrides(pairs)));
    let file = file.map(|bytes| ("f", bytes));
    load(Inputs { file, env: &env, overrides: &flags, host: &Isolated("box") })
}

/// Loads a combined node's file with more lines, the first of which is line 6.
fn with(lines: &str) -> Result<Loaded, SettingsError> {
    load_all(Some(format!("{COMBINED}{lines}").as_bytes()), &[], &[("log.dir", "/data")])
}

#[test]
fn the_stock_files_of_kafka_3_and_4_load_with_two_notes_and_no_warning() {
    let (client, controller) = ("PLAINTEXT://localhost:9092", "CONTROLLER://localhost:9093");
    let both = format!("{client},{controller}");
    for quorum in ["voters=1@localhost:9093", "bootstrap.servers=localhost:9093"] {
        for (roles, id, listeners, advertised) in [
            ("broker,controller", 1, "PLAINTEXT://:9092,CONTROLLER://:9093", both.as_str()),
            ("broker", 2, client, client),
            ("controller", 1, "CONTROLLER://:9093", controller),
        ] {
            let text = format!(
                "process.roles={roles}\nnode.id={id}\ncontroller.quorum.{quorum}\n\
                 listeners={listeners}\nadvertised.listeners={advertised}\n{STOCK}"
            );
            let Loaded { config, notices } = load_all(Some(text.as_bytes()), &[], &[]).unwrap();
            assert_eq!(config.listeners[0].advertised.host, "localhost");
            assert_eq!(config.socket_send_buffer_bytes, Some(102_400));
            let [Notice::Note(unimplemented), Notice::Note(inapplicable)] = &notices[..] else {
                panic!("{notices:?}");
            };
            assert_says(unimplemented, "share.coordinator.state.topic.min.isr");
            assert_says(inapplicable, "num.io.threads, num.network.threads");
        }
    }
}

#[test]
fn with_no_file_it_is_one_node_on_loopback() {
    let Loaded { config, notices } = load_all(None, &[], &[]).unwrap();
    assert!(notices.is_empty() && config.is_alone_by_default());
    assert_eq!(config.node_id, NodeId(1));
    assert_eq!(config.listeners[0].bind.to_string(), "localhost:9092");
    assert_eq!(config.metadata_log_dir.to_str(), Some("./penstock-data"));
    assert_eq!(config.queued_max_request_bytes, None);
    assert_eq!(config.socket_receive_buffer_bytes, None);
    assert_eq!((config.broker_session_timeout_ms, config.shard_cpus), (3000, None));
}

#[test]
fn a_file_may_be_written_in_any_of_javas_ways() {
    let utf16 = "\u{feff}# 設定\r\nk=é,b\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    let files: [Vec<u8>; 9] = [
        "k=é,b\r\n".into(),
        "\u{feff}k = é,b \t".into(),
        "k:é,b\r".into(),
        "  k   é,b".into(),
        "k=é,\\\r\n    b".into(),
        "k=é,\\  \n b\\".into(),
        "# 設定 C:\\users\\\n! тоже\nk=\\u00e9,b".into(),
        [b"#\x90\xdd\x95\x5c\n", "k=é,b".as_bytes()].concat(),
        utf16.collect(),
    ];
    for file in files {
        let found = parse_properties(&file).unwrap();
        let found: Vec<_> = found.iter().map(|p| (p.key.as_str(), p.value.as_str())).collect();
        assert_eq!(found, [("k", "é,b")], "{file:?}");
    }
    assert_says(&parse_properties(b"k=\xe9").unwrap_err().to_string(), "not valid UTF-8");
}

#[test]
fn a_latin_1_byte_in_a_comment_does_not_stop_a_start() {
    let file = [b"# caf\xe9\nlog.dirs=/data\n", COMBINED.as_bytes()].concat();
    let file = Some(("server.properties", &file[..]));
    let loaded =
        load(Inputs { file, env: &[], overrides: &[], host: &Isolated("localhost") }).unwrap();
    assert_eq!(loaded.config.log_dirs, [Path::new("/data")]);
    assert_eq!(loaded.notices, []);
}

#[test]
fn a_bad_setting_is_refused_with_its_place_and_what_is_allowed() {
    for (lines, words) in [
        ("a=\\\n1\r\nnum.partitions=x", "f, line 8: num.partitions cannot be \"x\": it must be a"),
        ("log.retention.hours=1.5", "a whole number from -1 to"),
        ("offsets.topic.replication.factor=0", "from 1 to 32767"),
        ("compression.type=zip", "one of producer, uncompressed, gzip"),
        ("log.dirs=C:\\users", "line 6: \\u must be followed by four hex digits"),
        ("log.dirs=\"/a\"", "log.dirs begins with a quote"),
        ("log.dirs=/a,/a/", "none twice"),
        ("shard.cpus=0-2,2", "such as 0,2-3"),
        ("shard.cpus=0,2-3\nnum.shards=2", "the number of CPUs in shard.cpus, 3"),
        ("broker.id=2", "broker.id is 2 but node.id is 1"),
        ("node.id=2", "line 3: controller.quorum.voters must include node.id 2"),
        ("process.roles=", "process.roles is not set"),
        ("process.roles=controller", "process.roles lacks broker"),
        (
            "broker.heartbeat.interval.ms=3000\nbroker.session.timeout.ms=3000",
            "less than broker.session.timeout.ms",
        ),
        ("listeners=PLAINTEXT://:::9092:", "NAME://HOST:PORT"),
        ("listeners=PLAINTEXT://:9092", "none for the controller"),
        ("listeners=PLAINTEXT://:9093,CONTROLLER://:9093", "cannot share port 9093"),
        ("listeners=SSL://:9092,CONTROLLER://:9093", "uses TLS, and has no key"),
        ("listeners=A://:9092,CONTROLLER://:9093", "A, which has no protocol"),
        ("controller.listener.names=", "add it to controller.listener.names"),
        (
            "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:SASL_SSL",
            "CONTROLLER uses TLS",
        ),
        ("advertised.listeners=PLAINTEXT://0.0.0.0:9092", "nobody can connect to"),
        ("advertised.listeners=B://b:1", "B, which is not in listeners"),
        ("inter.broker.listener.name=CONTROLLER", "it must be one of PLAINTEXT"),
        ("authorizer.class.name=a.B", "StandardAuthorizer"),
    ] {
        assert_says(&with(lines).unwrap_err().to_string(), words);
    }
    assert_eq!(with("num.partitions=0\nfetch.max.bytes=0").unwrap_err().problems.len(), 2);
}

const SECURED: &str = r#"listener.security.protocol.map=PLAINTEXT:SASL_SSL,CONTROLLER:SSL
    ssl.keystore.location=/all.pem
    ssl.truststore.location=/trusted.pem
    ssl.client.auth=required
    sasl.enabled.mechanisms=SCRAM-SHA-256,SCRAM-SHA-512,PLAIN
    sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required username="node" password="hush \\"x" user_bob='hush';
"#;

#[test]
fn a_listener_has_its_own_security_settings_before_the_nodes() {
    let own = "listener.name.CONTROLLER.ssl.keystore.location=/own.pem
        listener.name.controller.ssl.key.password=hush
        listener.name.plaintext.scram-sha-512.connections.max.reauth.ms=5000
        connections.max.reauth.ms=9000";
    let Loaded { config, notices, .. } = with(&format!("{SECURED}{own}")).unwrap();
    assert!(notices.is_empty() && !format!("{config:?}").contains("hush"));
    let [clients, controllers] = [0, 1].map(|place| config.listeners[place].security.clone());
    let shown = |tls: Tls| (tls.keystore.location.unwrap(), tls.client_auth);
    assert_eq!(shown(clients.tls.unwrap()), ("/all.pem".into(), ClientAuth::None));
    assert_eq!(shown(controllers.tls.unwrap()), ("/own.pem".into(), ClientAuth::Required));
    let (sasl, credentials) =
        (clients.sasl.unwrap(), config.security.to_brokers.credentials.unwrap());
    assert_eq!((sasl.session_ms, sasl.plain_users["bob"].expose()), (Some(5000), "hush"));
    assert_eq!(
        (credentials.mechanism.name(), credentials.password.expose()),
        ("SCRAM-SHA-256", "hush \"x")
    );
    assert!(config.security.is_secured && !config.security.has_console);
}

#[test]
fn security_settings_that_cannot_work_are_refused_without_their_secrets() {
    for (lines, words) in [
        ("sasl.enabled.mechanisms=GSSAPI", "Penstock has PLAIN"),
        ("sasl.enabled.mechanisms=", "cannot be empty"),
        (
            "sasl.enabled.mechanisms=SCRAM-SHA-256\nsasl.mechanism.inter.broker.protocol=PLAIN",
            "which sasl.enabled.mechanisms lacks",
        ),
        (
            "sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required password=hush;",
            "must give a username",
        ),
        ("ssl.truststore.location=", "asks for certificates, and trusts none"),
        ("principal.builder.class=a.B", "cannot run Java classes"),
        ("max.connections.per.ip.overrides=10.0.0.1", "HOST:COUNT"),
        (
            "authorizer.class.name=kafka.security.authorizer.AclAuthorizer\nsuper.users=a",
            "User:alice;",
        ),
    ] {
        let error = with(&format!("{SECURED}{lines}")).unwrap_err().to_string();
        assert_says(&error, words);
        assert!(!error.contains("hush"));
    }
}

#[test]
fn a_file_must_say_where_its_data_goes() {
    let load = |text: &str| load_all(Some(text.as_bytes()), &[], &[]);
    let error = load(&format!("{COMBINED}logs.dirs=/a")).unwrap_err();
    assert_says(&error.to_string(), "f: log.dirs is not set");
    assert_says(&format!("{:?}", error.notices), "did you mean log.dirs?");
    assert!(load(&format!("{COMBINED}metadata.log.dir=/m")).is_err());
    let controller = "process.roles=controller\nlisteners=CONTROLLER://:9093\nmetadata.log.dir=/m";
    assert_eq!(
        load(&format!("{COMBINED}{controller}")).unwrap().config.log_dirs,
        [Path::new("/m")]
    );
}

#[test]
fn a_heartbeat_that_fits_only_kafkas_default_session_is_lowered() {
    let heartbeat = |lines| with(lines).unwrap().config.broker_heartbeat_interval_ms;
    assert_eq!(heartbeat("broker.heartbeat.interval.ms=3000"), 1000);
    assert_eq!(
        heartbeat("broker.heartbeat.interval.ms=3000\nbroker.session.timeout.ms=9000"),
        3000
    );
}

#[test]
fn a_zookeeper_file_is_told_what_to_use_instead() {
    let error = load_all(Some(b"broker.id=0\nzookeeper.connect=zk:2181"), &[], &[]).unwrap_err();
    assert_says(&error.to_string(), "line 2: zookeeper.connect cannot be used");
    assert_says(&error.to_string(), "controller.quorum.voters=1@");
}

#[test]
fn what_does_nothing_is_named() {
    for (lines, words) in [
        (
            "num.partitons=3",
            "line 6: num.partitons is not a setting and is ignored; did you mean num.partitions?",
        ),
        ("retention.ms=1", "did you mean log.retention.ms?"),
        ("num.partitions=1\nnum.partitions=2", "replaces the value on line 6"),
        ("listener.name.plaintext.max.connections=5", "no effect yet"),
        ("listener.name.a.oauthbearer.sasl.login.class=a.B", "no effect yet"),
        ("ssl.provider=BC", "no effect,"),
        ("inter.broker.protocol.version=2.8", "no effect,"),
    ] {
        let notices = with(lines).unwrap().notices;
        let [Notice::Warning(text) | Notice::Note(text)] = &notices[..] else { panic!("{lines}") };
        assert_says(text, words);
    }
}

#[test]
fn listeners_may_be_many_and_ipv6_and_are_advertised_under_the_host_name() {
    let lines = "listeners=in://[::]:1,OUT://::1:2,ANY://:3,CONTROLLER://0.0.0.0:4
        listener.security.protocol.map=IN:PLAINTEXT,out:plaintext,ANY:PLAINTEXT
        advertised.listeners=ANY://example.test:30
        inter.broker.listener.name=in";
    let config = with(lines).unwrap().config;
    let show = |l: &Listener| format!("{} {} {}", l.name, l.advertised, l.is_controller);
    let shown: Vec<_> = config.listeners.iter().map(show).collect();
    let expected = [
        "IN box:1 false",
        "OUT [::1]:2 false",
        "ANY example.test:30 false",
        "CONTROLLER box:4 true",
    ];
    assert_eq!(shown, expected);
    assert_eq!(config.listeners[1].bind.host, "::1");
}

#[test]
fn variables_override_the_file_and_flags_override_both() {
    let file = format!("{COMBINED}num.partitions=2\nbroker.rack=a\nlog.dirs=/a");
    let env = [("KAFKA_NUM_PARTITIONS", "3"), ("KAFKA_BROKER_RACK", "b")];
    let config = load_all(Some(file.as_bytes()), &env, &[("broker.rack", "c")]).unwrap().config;
    assert_eq!(
        (ClusterConfig::read(config.file()).num_partitions, config.rack.as_deref()),
        (3, Some("c"))
    );
    let error = load_all(None, &[("KAFKA_NODE_ID", "x")], &[]).unwrap_err();
    assert_says(&error.to_string(), "variable KAFKA_NODE_ID: node.id cannot be");
}

#[test]
fn variables_map_as_in_kafkas_images() {
    for (variable, value, key) in [
        ("KAFKA_A_B__C___D", "", Some("a.b_c-d")),
        ("KAFKA_LOG_DIRS", "", Some("log.dirs")),
        ("KAFKA_CFG_LOG_DIRS", "", Some("log.dirs")),
        ("PATH", "", None),
        ("KAFKA_HEAP_OPTS", "", None),
        ("KAFKA_LOG4J_ROOT_LOGLEVEL", "", None),
        ("KAFKA_JMX_PORT", "9999", None),
        ("KAFKA_PORT", "tcp://10.0.0.1:9092", None),
        ("KAFKA_UI_PORT_80_TCP_ADDR", "", None),
        ("KAFKA_SERVICE_HOST", "", None),
        ("KAFKA_0_SERVICE_PORT_CLIENT", "", None),
    ] {
        assert_eq!(environment::setting_key(variable, value).as_deref(), key, "{variable}");
    }
}

proptest! {
    #[test]
    fn no_file_panics(bytes: Vec<u8>, text in r"[\\uD8a=: \r\n#é]{0,30}") {
        let _ = load_all(Some(&bytes), &[], &[]);
        let _ = with(&text);
    }

    #[test]
    fn no_value_panics(
        key in prop::sample::select(Vec::from_iter(broker_table::ALL.keys().copied())),
        value in r"-?[0-9]{1,19}|[-0-9A@:/,\[\]é*]{0,12}",
    ) {
        if let Ok(Loaded { config, .. }) = with(&format!("{key}={value}")) {
            let none = &Overrides::new();
            Layers { node: none, cluster: none, file: config.file() }.topic(none);
        }
    }
}
