"""Secures a cluster throughout: its client listener, the traffic between nodes, and ACLs."""

import base64
import copy
import hashlib
import hmac
import ssl
import uuid

from confluent_kafka import Producer

from certificates import Authority
from cluster import eventually
from messages import Codec

AUTHORIZER = "org.apache.kafka.metadata.authorizer.StandardAuthorizer"
PASSWORDS = {"admin": "admin-secret", "node": "node-secret", "alice": "alice-secret"}
SCRAMS = ("SCRAM-SHA-256", "SCRAM-SHA-512")
MECHANISMS = ("PLAIN", *SCRAMS)


def jaas(user, password):
    module = "org.apache.kafka.common.security.scram.ScramLoginModule"
    return f'{module} required username="{user}" password="{password}";'


def password_of(user):
    return PASSWORDS.get(user, f"{user}-secret")


def start_tls(connection, context):
    connection.stream.close()
    host = connection.socket.getpeername()[0]
    connection.socket = context.wrap_socket(connection.socket, server_hostname=host)
    connection.stream = connection.socket.makefile("rb")


def digest_of(mechanism):
    return "sha" + mechanism[-3:]


def sasl_exchange(mechanism, user, password, exchange):
    """`exchange` sends a token, and returns the one that comes back."""
    if mechanism == "PLAIN":
        return exchange(f"\0{user}\0{password}".encode())
    digest, first = digest_of(mechanism), f"n={user},r={uuid.uuid4().hex}"
    challenge = exchange(f"n,,{first}".encode()).decode()
    nonce, salt, rounds = (part[2:] for part in challenge.split(","))
    salted = hashlib.pbkdf2_hmac(digest, password.encode(), base64.b64decode(salt), int(rounds))
    key, last = hmac.digest(salted, b"Client Key", digest), f"c=biws,r={nonce}"
    transcript = f"{first},{challenge},{last}".encode()
    signature = hmac.digest(hashlib.new(digest, key).digest(), transcript, digest)
    proof = base64.b64encode(bytes(a ^ b for a, b in zip(key, signature, strict=True)))
    return exchange(f"{last},p=".encode() + proof)


def authenticate(connection, mechanism, user, password=None, version=2):
    """Runs the SASL handshake and exchange, and returns the last response."""
    responses = []

    def request(api, version, **fields):
        codec = Codec(api, version)
        responses.append(codec.decode(connection.call(codec.key, version, codec.encode(fields))))
        return responses[-1]

    def exchange(token):
        return request("SaslAuthenticate", version, auth_bytes=token).auth_bytes

    if not request("SaslHandshake", 1, mechanism=mechanism).error_code:
        sasl_exchange(mechanism, user, password or password_of(user), exchange)
    return responses[-1]


def seen_by(cluster, user, node=1):
    """Returns a copy of the node whose raw connections authenticate as `user`."""
    node = copy.copy(cluster.brokers[node])
    node.handshake = cluster.security.handshake(user)
    return node


def await_log(cluster, provoke, *words):
    """Calls `provoke` until a log has the words, because nodes throttle such lines."""

    def is_logged():
        if not cluster.logged(*words):
            provoke()
        return cluster.logged(*words)

    eventually(is_logged, f"the log has {words}", 20)


def await_refusal(cluster, settings, told, logged):
    """Connects with these settings until both librdkafka and the node have named the error."""
    errors = []
    retrying = {"reconnect.backoff.ms": 50, "reconnect.backoff.max.ms": 100}
    producer = Producer(cluster.client() | settings | retrying | {"error_cb": errors.append})

    def is_named():
        producer.poll(0)
        return any(told in error.str() for error in errors) and cluster.logged(logged)

    producer.produce("refused", b"")
    try:
        eventually(is_named, f"the client is told {told!r}, and the log has {logged!r}", 20)
    except AssertionError as failure:
        raise AssertionError(errors[-3:], cluster.logged("WARN")[-3:]) from failure
    finally:
        producer.purge()


class Security:
    """`admin` and `node` are super users, and `alice` starts with no ACL. Under SSL, a user is the
    common name of a certificate."""

    def __init__(self, root, protocol="SASL_SSL", mechanism="SCRAM-SHA-256"):
        self.root, self.protocol, self.mechanism = root, protocol, mechanism
        self.authority = Authority(root)
        self.has_tls, self.has_sasl = protocol.endswith("SSL"), protocol.startswith("SASL")
        self.format_flags = [
            f"--add-scram={scram}=[name={user},password={password}]"
            for user, password in PASSWORDS.items()
            for scram in SCRAMS
        ]

    def node_settings(self, node):
        """The client listener keeps the name PLAINTEXT, whatever it speaks."""
        protocols = f"PLAINTEXT:{self.protocol},CONTROLLER:{self.protocol}"
        return {
            "listener.security.protocol.map": protocols,
            "ssl.keystore.location": self.authority.issue("CN=node", node.host).pem(),
            "ssl.truststore.location": self.authority.path,
            "ssl.client.auth": "required",
            "ssl.principal.mapping.rules": "RULE:CN=([^,]*)/$1/,DEFAULT",
            "sasl.enabled.mechanisms": ",".join(MECHANISMS),
            "sasl.mechanism.inter.broker.protocol": self.mechanism,
            "sasl.mechanism.controller.protocol": self.mechanism,
            "sasl.jaas.config": jaas("node", PASSWORDS["node"]),
            "authorizer.class.name": AUTHORIZER,
            "super.users": "User:admin;User:node",
        }

    def context(self, identity=None):
        context = ssl.create_default_context(cafile=self.authority.path)
        if identity:
            context.load_cert_chain(identity.pem())
        return context

    def handshake(self, user="admin", password=None):
        """Returns a function that secures a raw connection. With no user it skips SASL."""
        has_certificate = user and not self.has_sasl
        context = self.context(has_certificate and self.authority.issue(f"CN={user}"))

        def secure(connection):
            if self.has_tls:
                start_tls(connection, context)
            if self.has_sasl and user:
                outcome = authenticate(connection, self.mechanism, user, password)
                assert not outcome.error_code, outcome

        return secure

    def kafka_python(self, user="admin", password=None):
        settings = {"security_protocol": self.protocol}
        if self.has_tls:
            identity = not self.has_sasl and self.authority.issue(f"CN={user}")
            settings["ssl_context"] = self.context(identity)
        if self.has_sasl:
            settings |= {"sasl_mechanism": self.mechanism, "sasl_plain_username": user}
            settings["sasl_plain_password"] = password or password_of(user)
        return settings

    def librdkafka(self, user="admin", password=None):
        settings = {"security.protocol": self.protocol}
        if self.has_tls:
            settings["ssl.ca.location"] = str(self.authority.path)
        if self.has_sasl:
            settings |= {"sasl.mechanism": self.mechanism, "sasl.username": user}
            settings["sasl.password"] = password or password_of(user)
        elif self.has_tls:
            own = str(self.authority.issue(f"CN={user}").pem())
            settings |= {"ssl.key.location": own, "ssl.certificate.location": own}
        return settings

    def command_config(self, user="admin", password=None):
        """The path of a properties file for Kafka's tools, and Penstock's."""
        settings = {"security.protocol": self.protocol}
        if self.has_tls:
            settings["ssl.truststore.type"] = "PEM"
            settings["ssl.truststore.location"] = self.authority.path
        if self.has_sasl:
            settings["sasl.mechanism"] = self.mechanism
            settings["sasl.jaas.config"] = jaas(user, password or PASSWORDS[user])
        elif self.has_tls:
            settings["ssl.keystore.type"] = "PEM"
            settings["ssl.keystore.location"] = self.authority.issue(f"CN={user}").pem()
        path = self.root / f"{user}.properties"
        path.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        return path
