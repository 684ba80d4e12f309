"""Security settings as Kafka's images and operators write them, on a running node."""

from access import DESCRIBE, GROUP, READ, TOPIC, SecurityAdmin, acl, credential
from certificates import Authority
from cluster import Cluster, eventually, free_ports, penstock
from listeners import PLAIN, PROVIDERS, add_listener, admits, authenticates, refusal, shell
from raw_client import BROKER_RESOURCE, RawClient, new_topic
from secured import AUTHORIZER, SCRAMS, seen_by


def with_variables(node, **variables):
    node.launcher = ["env", *(f"{name}={value}" for name, value in variables.items())]


def test_passwords_come_from_providers_and_jaas_files_and_show_nowhere(tmp_path):
    (tmp_path / "secrets").write_text("other=unused\napp=hush-file\n")
    (tmp_path / "dir").write_text("hush-dir\n")
    (tmp_path / "jaas").write_text(
        f'KafkaServer {{\n {PLAIN} required\n // user_gone="old"\n user_app="hush-jaas";\n}};'
    )
    classes = {"file": "File", "dir": "Directory", "env": "EnvVar"}
    providers = {
        f"config.providers.{k}.class": f"{PROVIDERS}.{v}ConfigProvider" for k, v in classes.items()
    }
    providers["config.providers"] = ",".join(classes)
    cluster = Cluster(tmp_path, settings=providers | {"sasl.enabled.mechanisms": "PLAIN"})
    node, placeholder = cluster.brokers[1], f"${{file:{tmp_path}/secrets:app}}"
    users = f'user_app="{placeholder}" user_dir="${{dir:{tmp_path}:dir}}" user_env="${{env:APP}}"'
    entry = f'{PLAIN} required /* user_gone="old" */ {users};'
    listed = add_listener(node, "listed", "SASL_PLAINTEXT", {"plain.sasl.jaas.config": entry})
    filed = add_listener(node, "filed", "SASL_PLAINTEXT")
    node.configure({"broker.rack": "${env:RACK}"})
    assert "the variable APP is not set" in refusal(node)

    flag = f"-Djava.security.auth.login.config={tmp_path}/jaas"
    with_variables(node, APP="hush-env", RACK="hush-rack", KAFKA_OPTS=flag)
    with cluster:
        for user, password in ("app", "hush-file"), ("dir", "hush-dir"), ("env", "hush-env"):
            assert authenticates(listed, user, password)
        assert authenticates(filed, "app", "hush-jaas") and not authenticates(
            listed, "app", "hush-jaas"
        )
        assert not authenticates(listed, "app", placeholder)
        assert not authenticates(listed, "gone", "old") and not authenticates(filed, "gone", "old")

        operator = SecurityAdmin(node)
        operator.alter_users(credential("stored", "secret"))
        assert not authenticates(listed, "stored", "secret")
        configs = operator.configs("1", BROKER_RESOURCE, include_synonyms=True)
        assert "hush" not in f"{configs} {node.log()}"

        properties = providers | {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN"}
        properties["sasl.jaas.config"] = (
            f'{PLAIN} required username="app" password="{placeholder}";'
        )
        (path := tmp_path / "client").write_text(
            "".join(f"{k}={v}\n" for k, v in properties.items())
        )
        done = penstock("topic", "list", "-b", f"127.0.0.1:{listed}", "--command-config", path)
        assert (done.returncode, done.stderr) == (0, "")


def test_the_variables_of_the_images_guard_a_node(tmp_path):
    authority, cluster = Authority(tmp_path), Cluster(tmp_path)
    node, creds = cluster.brokers[1], tmp_path / "creds"
    creds.write_text("hush\n")
    port = add_listener(node, "users", "SSL")
    with_variables(
        node,
        KAFKA_SSL_KEYSTORE_FILENAME=authority.issue("CN=node").p12("hush"),
        KAFKA_SSL_KEYSTORE_CREDENTIALS=creds,
        KAFKA_SSL_KEY_CREDENTIALS=creds,
        KAFKA_SSL_TRUSTSTORE_FILENAME=authority.p12("hush"),
        KAFKA_SSL_TRUSTSTORE_CREDENTIALS=creds,
        KAFKA_TLS_CLIENT_AUTH="required",
        KAFKA_CFG_AUTHORIZER_CLASS_NAME=AUTHORIZER,
    )
    with cluster:
        assert admits(port, authority.issue("CN=app").pem(), authority.path) and not admits(port)
        assert "lacks Create" in RawClient(node).try_create(new_topic("denied")).error_message


def test_a_failed_start_prints_the_warning_that_explains_it(tmp_path):
    node = Cluster(tmp_path).brokers[1]
    add_listener(node, "users", "SSL")
    with_variables(node, KAFKA_SSL_KEYSTORE_FILENAME="absent.p12")
    assert "cannot use /etc/kafka/secrets/absent.p12" in refusal(node)
    with_variables(node, KAFKA_SSL_KEYSTORE_PATH="/a.p12")
    assert "ssl.keystore.path" in refusal(node)
    node.configure({"log.dirs": None, "logs.dirs": tmp_path})
    printed = refusal(node)
    assert "did you mean log.dirs?" in printed and "log.dirs is not set" in printed


def test_a_controller_listener_is_not_left_open_beside_a_secured_one(tmp_path):
    node = Cluster(tmp_path).brokers[1]
    add_listener(node, "SASL_PLAINTEXT", "SASL_PLAINTEXT")
    for protocols in None, "PLAINTEXT:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT":
        node.configure({"listener.security.protocol.map": protocols})
        assert "CONTROLLER, which has no protocol" in refusal(node)


def test_a_file_in_the_form_that_strimzi_generates_runs(tmp_path):
    authority, cluster = Authority(tmp_path), Cluster(tmp_path)
    node, (control, replication, scram) = cluster.brokers[1], free_ports(3)
    own = authority.issue("CN=my-cluster-kafka,O=io.strimzi").pem()
    shell(
        tmp_path,
        f"openssl pkcs12 -export -in {own} -certfile {authority.path} -name my-cluster-0"
        " -password pass:hush -certpbe aes-128-cbc -keypbe aes-128-cbc -macalg sha256 -out own.p12",
        "printf zone-a > rack.id",
    )
    internal = "".join(
        f"""
listener.name.{name}.ssl.keystore.location={tmp_path}/own.p12
listener.name.{name}.ssl.keystore.password=${{strimzienv:CERTS_STORE_PASSWORD}}
listener.name.{name}.ssl.keystore.type=PKCS12
listener.name.{name}.ssl.truststore.location={authority.p12("hush")}
listener.name.{name}.ssl.truststore.password=${{strimzienv:CERTS_STORE_PASSWORD}}
listener.name.{name}.ssl.truststore.type=PKCS12
listener.name.{name}.ssl.client.auth=required"""
        for name in ("controlplane-9090", "replication-9091")
    )
    ports = {"CONTROLPLANE-9090": control, "REPLICATION-9091": replication}
    ports |= {"PLAIN-9092": node.port, "SCRAM-9094": scram}
    listeners = ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items())
    node.config.write_text(f"""##########
# Node / Broker ID
##########
broker.id=1
node.id=1
broker.rack=${{strimzidir:{tmp_path}:rack.id}}
process.roles=broker,controller
controller.listener.names=CONTROLPLANE-9090
controller.quorum.voters=1@127.0.0.1:{control}
metadata.log.dir={node.data}
log.dirs={node.data}
{internal}
listener.name.scram-9094.scram-sha-512.sasl.jaas.config=\
org.apache.kafka.common.security.scram.ScramLoginModule required ;
listener.name.scram-9094.sasl.enabled.mechanisms=SCRAM-SHA-512
listener.security.protocol.map=CONTROLPLANE-9090:SSL,REPLICATION-9091:SSL,\
PLAIN-9092:PLAINTEXT,SCRAM-9094:SASL_PLAINTEXT
listeners={listeners}
advertised.listeners={listeners}
inter.broker.listener.name=REPLICATION-9091
sasl.enabled.mechanisms=
ssl.secure.random.implementation=SHA1PRNG
ssl.endpoint.identification.algorithm=HTTPS
authorizer.class.name={AUTHORIZER}
super.users=User:CN=my-cluster-kafka,O=io.strimzi;User:ANONYMOUS
config.providers=strimzienv,strimzisecrets,strimzifile,strimzidir
config.providers.strimzienv.class={PROVIDERS}.EnvVarConfigProvider
config.providers.strimzienv.param.allowlist.pattern=.*
config.providers.strimzisecrets.class=io.strimzi.kafka.KubernetesSecretConfigProvider
config.providers.strimzifile.class={PROVIDERS}.FileConfigProvider
config.providers.strimzifile.param.allowed.paths=/opt/kafka
config.providers.strimzidir.class={PROVIDERS}.DirectoryConfigProvider
config.providers.strimzidir.param.allowed.paths={tmp_path}
""")
    with_variables(node, CERTS_STORE_PASSWORD="hush")
    with cluster:
        operator = SecurityAdmin(node)
        assert [broker.rack for broker in operator.request("Metadata").brokers] == ["zone-a"]
        operator.alter_users(credential("app", "secret", SCRAMS[1]))
        assert authenticates(scram, "app", "secret", SCRAMS[1])
        assert admits(replication, own, authority.path) and not admits(replication)
        assert not cluster.logged("WARN", "properties")


def test_a_pattern_is_assigned_only_the_topics_that_its_user_may_describe(acl_cluster):
    operator = SecurityAdmin(acl_cluster.brokers[1])
    user, topics = operator.new_user(), [operator.create(name=f"orders-{n}") for n in "ab"]
    operator.grant(acl(user, READ, GROUP, "billing"), acl(user, DESCRIBE, TOPIC, "orders-a"))
    member, beat = RawClient(seen_by(acl_cluster, user)), {"group_id": "billing", "member_id": "m"}
    assert not operator.request("FindCoordinator", 1, key="billing").error_code
    joining = {"subscribed_topic_regex": "orders-.*", "rebalance_timeout_ms": 30_000}

    def targets():
        if member.request("ConsumerGroupHeartbeat", **beat, **joining).error_code:
            return None
        [group] = operator.request("ConsumerGroupDescribe", group_ids=["billing"]).groups
        return {topic.topic_id for topic in group.members[0].target_assignment.topic_partitions}

    assert eventually(targets, "the member joins") == {topics[0].id}
    operator.grant(acl(user, DESCRIBE, TOPIC, "orders-b"))
    assert targets() == {topic.id for topic in topics}
