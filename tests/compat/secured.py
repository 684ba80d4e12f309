"""Secures a cluster throughout: its client listener, the traffic between nodes, and ACLs."""

from certificates import Authority

AUTHORIZER = "org.apache.kafka.metadata.authorizer.StandardAuthorizer"
PASSWORDS = {"admin": "admin-secret", "node": "node-secret", "alice": "alice-secret"}
SCRAMS = ("SCRAM-SHA-256", "SCRAM-SHA-512")


def jaas(user, password):
    module = "org.apache.kafka.common.security.scram.ScramLoginModule"
    return f'{module} required username="{user}" password="{password}";'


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
            "sasl.enabled.mechanisms": ",".join(("PLAIN", *SCRAMS)),
            "sasl.mechanism.inter.broker.protocol": self.mechanism,
            "sasl.mechanism.controller.protocol": self.mechanism,
            "sasl.jaas.config": jaas("node", PASSWORDS["node"]),
            "authorizer.class.name": AUTHORIZER,
            "super.users": "User:admin;User:node",
        }

    def librdkafka(self, user="admin", password=None):
        settings = {"security.protocol": self.protocol}
        if self.has_tls:
            settings["ssl.ca.location"] = str(self.authority.path)
        if self.has_sasl:
            settings |= {"sasl.mechanism": self.mechanism, "sasl.username": user}
            settings["sasl.password"] = password or PASSWORDS[user]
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
