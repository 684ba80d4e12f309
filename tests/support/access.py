"""An operator's requests about users, ACLs and quotas."""

import hashlib
import uuid

import wire
from admin import Admin
from secured import SCRAMS, digest_of, password_of

ANY, MATCH, LITERAL, PREFIXED = 1, 2, 3, 4
TOPIC, GROUP, CLUSTER, TRANSACTIONAL_ID = 2, 3, 4, 5
DENY, ALLOW = 2, 3
ALL, READ, WRITE, CREATE, DELETE, ALTER, DESCRIBE = range(2, 9)
CLUSTER_ACTION, DESCRIBE_CONFIGS, ALTER_CONFIGS, IDEMPOTENT_WRITE = range(9, 13)
THE_CLUSTER = (CLUSTER, "kafka-cluster")


def acl(user, operation, kind, name, pattern=LITERAL, permission=ALLOW, host="*"):
    return {
        "resource_type": kind,
        "resource_name": name,
        "resource_pattern_type": pattern,
        "principal": f"User:{user}",
        "host": host,
        "operation": operation,
        "permission_type": permission,
    }


def acl_filter(user=None, name=None, pattern=ANY):
    return {
        "resource_type_filter": ANY,
        "resource_name_filter": name,
        "pattern_type_filter": pattern,
        "principal_filter": user and f"User:{user}",
        "host_filter": None,
        "operation": ANY,
        "permission_type": ANY,
    }


def credential(user, password=None, mechanism=SCRAMS[0], iterations=4096):
    salt, password = uuid.uuid4().bytes, (password or password_of(user)).encode()
    return {
        "name": user,
        "mechanism": SCRAMS.index(mechanism) + 1,
        "iterations": iterations,
        "salt": salt,
        "salted_password": hashlib.pbkdf2_hmac(digest_of(mechanism), password, salt, iterations),
    }


def quota(entity, **rates):
    """`entity` maps kinds to names, or to None for the default. A rate of None is removed."""
    return {
        "entity": [{"entity_type": kind, "entity_name": name} for kind, name in entity.items()],
        "ops": [{"key": k, "value": v or 0, "remove": v is None} for k, v in rates.items()],
    }


class SecurityAdmin(Admin):
    def alter_users(self, *upsertions, deletions=()):
        fields = {"upsertions": upsertions, "deletions": deletions}
        return [r.error_code for r in self.request("AlterUserScramCredentials", **fields).results]

    def new_user(self):
        name = f"user-{uuid.uuid4().hex[:8]}"
        assert self.alter_users(credential(name)) == [wire.NONE]
        return name

    def grant(self, *acls, version=None):
        results = self.request("CreateAcls", version, creations=acls).results
        assert [result.error_code for result in results] == [wire.NONE] * len(acls)

    def revoke(self, user, version=None):
        [result] = self.request("DeleteAcls", version, filters=[acl_filter(user)]).filter_results
        assert result.error_code == wire.NONE
        return result.matching_acls

    def acls(self, *args, version=None):
        response = self.request("DescribeAcls", version, **acl_filter(*args))
        assert response.error_code == wire.NONE
        return {(r.resource_name, a.operation) for r in response.resources for a in r.acls}

    def try_limit(self, entity, version=None, validate_only=False, **rates):
        fields = {"entries": [quota(entity, **rates)], "validate_only": validate_only}
        return self.request("AlterClientQuotas", version, **fields).entries[0].error_code

    def limit(self, entity, **rates):
        assert self.try_limit(entity, **rates) == wire.NONE

    def quotas(self, kind, name, version=None, strict=False):
        components = [{"entity_type": kind, "match_type": 0, "match": name}]
        response = self.request(
            "DescribeClientQuotas", version, components=components, strict=strict
        )
        return {value.key: value.value for entry in response.entries for value in entry.values}
