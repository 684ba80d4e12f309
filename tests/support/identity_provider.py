"""An OAuth identity provider on loopback, with HTTPS, a key set and a token endpoint."""

import base64
import json
import ssl
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa, utils

from certificates import Authority

ISSUER, AUDIENCE = "https://issuer.test/", "kafka"
LOGIN_MODULE = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"


def encoded(value):
    raw = value if isinstance(value, bytes) else json.dumps(value).encode()
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


def number(value, size=None):
    return value.to_bytes(size or (value.bit_length() + 7) // 8, "big")


class Key:
    def __init__(self, algorithm="RS256", key_id=None):
        self.algorithm, self.id = algorithm, key_id or uuid.uuid4().hex
        if algorithm == "ES256":
            self.private = ec.generate_private_key(ec.SECP256R1())
            point = self.private.public_key().public_numbers()
            x, y = (encoded(number(it, 32)) for it in (point.x, point.y))
            self.jwk = {"kty": "EC", "crv": "P-256", "x": x, "y": y}
        elif algorithm == "EdDSA":
            self.private = ed25519.Ed25519PrivateKey.generate()
            x = encoded(self.private.public_key().public_bytes_raw())
            self.jwk = {"kty": "OKP", "crv": "Ed25519", "x": x}
        else:
            self.private = rsa.generate_private_key(65537, 2048)
            public = self.private.public_key().public_numbers()
            self.jwk = {
                "kty": "RSA",
                "n": encoded(number(public.n)),
                "e": encoded(number(public.e)),
            }
        self.jwk |= {"kid": self.id, "use": "sig"}

    def sign(self, message):
        if self.algorithm == "ES256":
            pair = utils.decode_dss_signature(self.private.sign(message, ec.ECDSA(hashes.SHA256())))
            return b"".join(number(it, 32) for it in pair)
        if self.algorithm == "EdDSA":
            return self.private.sign(message)
        is_pss = self.algorithm == "PS256"
        scheme = padding.PSS(padding.MGF1(hashes.SHA256()), 32) if is_pss else padding.PKCS1v15()
        return self.private.sign(message, scheme, hashes.SHA256())

    def token(self, user="alice", seconds=600, **claims):
        """A claim that is None is left out."""
        now = int(time.time())
        usual = {"sub": user, "iss": ISSUER, "aud": AUDIENCE, "iat": now, "exp": now + seconds}
        claims = {name: value for name, value in (usual | claims).items() if value is not None}
        message = f"{encoded({'alg': self.algorithm, 'kid': self.id})}.{encoded(claims)}"
        return f"{message}.{encoded(self.sign(message.encode()))}"


def key_set(keys):
    """Real providers also publish keys that are not for signatures, or of kinds yet to come."""
    return {"keys": [{"kty": "future", "kid": "other"}, *(key.jwk for key in keys)]}


class Handler(BaseHTTPRequestHandler):
    def respond(self, status, document):
        provider, body = self.server.provider, json.dumps(document).encode()
        provider.answering.wait()
        self.send_response(503 if provider.is_failing else status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.server.provider.key_requests += 1
        self.respond(200, key_set(self.server.provider.keys))

    def do_POST(self):
        provider = self.server.provider
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        user, secret = (
            base64.b64decode(self.headers["Authorization"].split()[1]).decode().split(":")
        )
        if secret != f"{user}-secret" or form["grant_type"] != ["client_credentials"]:
            return self.respond(401, {"error": "invalid_client"})
        provider.issued.append((user, form.get("scope")))
        token = provider.keys[-1].token(user, provider.token_seconds)
        return self.respond(200, {"access_token": token, "token_type": "Bearer"})

    def log_message(self, *_):
        pass


class Provider:
    """Signs with the last of `keys`. Each client's secret is its id followed by `-secret`."""

    def __init__(self, root):
        self.keys, self.issued, self.key_requests = [Key()], [], 0
        self.token_seconds, self.is_failing, self.answering = 600, False, threading.Event()
        self.answering.set()
        self.authority = Authority(root, "provider")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.authority.issue("CN=login").pem())
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.socket = context.wrap_socket(self.server.socket, server_side=True)
        self.server.provider, self.server.handle_error = self, lambda *_: None
        self.url = f"https://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=[0.05]).start()

    def close(self):
        self.answering.set()
        self.server.shutdown()
        self.server.server_close()

    def jaas(self, user, secret=None):
        options = f'clientId="{user}" clientSecret="{secret or user + "-secret"}" scope="kafka"'
        return f'{LOGIN_MODULE} required {options} ssl.truststore.location="{self.authority.path}";'

    def node_settings(self):
        """Settings that add OAUTHBEARER to the listener PLAINTEXT, as one writes them for Kafka."""
        prefix = "listener.name.plaintext"
        handler = "org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallbackHandler"
        return {
            f"{prefix}.sasl.enabled.mechanisms": "OAUTHBEARER,SCRAM-SHA-256",
            f"{prefix}.oauthbearer.sasl.jaas.config": self.jaas("node"),
            f"{prefix}.oauthbearer.sasl.server.callback.handler.class": handler,
            f"{prefix}.sasl.oauthbearer.jwks.endpoint.url": f"{self.url}/keys",
            f"{prefix}.oauthbearer.sasl.oauthbearer.expected.audience": f"other,{AUDIENCE}",
            "sasl.oauthbearer.expected.issuer": ISSUER,
            "sasl.oauthbearer.token.endpoint.url": f"{self.url}/token",
        }

    def librdkafka(self, user):
        return {
            "security.protocol": "SASL_PLAINTEXT",
            "sasl.mechanism": "OAUTHBEARER",
            "sasl.oauthbearer.method": "oidc",
            "sasl.oauthbearer.client.id": user,
            "sasl.oauthbearer.client.secret": f"{user}-secret",
            "sasl.oauthbearer.token.endpoint.url": f"{self.url}/token",
            "https.ca.location": str(self.authority.path),
        }
