//! Fuzzes the properties files of a node and of a client.

use penstock_config::{Inputs, Isolated, Layers, Outgoing, load, parse_properties};
use penstock_core::metadata::Overrides;

const PLAIN: &str = "process.roles=broker,controller\nnode.id : 1\n# A remark\nlog.dirs=/a,\\\n  /b\\u00e9\n\
    listeners=PLAINTEXT://:9092,CONTROLLER://[::1]:9093\ncontroller.listener.names CONTROLLER\r\n\
    controller.quorum.voters=1@localhost:9093\nlog.retention.hours=9\nshard.cpus=0,2-3\n";
const SECURED: &str = "listener.security.protocol.map=PLAINTEXT:SASL_SSL,CONTROLLER:SSL\n\
    ssl.keystore.location=a\nlistener.name.plaintext.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required /* c */ user_a='b';\n\
    config.providers=e\nconfig.providers.e.class=a.B\n\
    sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required username=\"a\" password=b;\nmax.connections.per.ip.overrides=[::1]:3\n\
    authorizer.class.name=kafka.security.authorizer.AclAuthorizer\nsuper.users=User:a;User:b\n\
    security.protocol=SASL_SSL\nsasl.mechanism=PLAIN\n";

pub fn seeds() -> Vec<Vec<u8>> {
    let wide = "\u{feff}".encode_utf16().chain(PLAIN.encode_utf16()).flat_map(u16::to_le_bytes);
    let mut seeds = vec![PLAIN.into(), [PLAIN, SECURED].concat().into(), wide.collect()];
    // Add each setting that has a default, so that the fuzzer knows every name.
    let (loaded, none) =
        (load(inputs(PLAIN.as_bytes())).expect("the sample is valid"), Overrides::new());
    let all = Layers { node: &none, cluster: &none, file: loaded.config.file() }.describe_broker();
    for some in all.chunks(20) {
        let lines =
            some.iter().filter_map(|it| Some(format!("{}={}\n", it.name, it.value.as_ref()?)));
        seeds.push((PLAIN.to_string() + &lines.collect::<String>()).into());
    }
    seeds
}

fn inputs(file: &[u8]) -> Inputs<'_> {
    Inputs { file: Some(("file", file)), env: &[], overrides: &[], host: &Isolated("host") }
}

pub fn run(input: &[u8]) {
    let properties = parse_properties(input).unwrap_or_default();
    let _ = Outgoing::for_client(&properties.into_iter().map(|it| (it.key, it.value)).collect());
    match load(inputs(input)) {
        Ok(loaded) => {
            let layers = Layers {
                node: &Overrides::new(),
                cluster: &Overrides::new(),
                file: loaded.config.file(),
            };
            let _ = (layers.dynamic(), layers.topic(&Overrides::new()));
            assert!(layers.describe_broker().iter().all(|it| !it.sensitive || it.value.is_none()));
        }
        Err(error) => {
            assert!(error.problems.iter().all(|line| line.starts_with("file")), "{error}")
        }
    }
}
