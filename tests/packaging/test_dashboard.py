"""The dashboard and the alert rules: valid PromQL, about series that a node really has."""

import itertools
import json
import re
from collections import defaultdict

import pytest
import yaml

import wire
from buckets import TIERED, Directory
from certificates import Authority
from clients import numbered, values, write
from cluster import REPOSITORY, Cluster, eventually
from flips import flip_value
from links import Link, cluster_in
from members import Group
from monitoring import Scrape, get, promtool, with_http
from raw_client import RawClient, unknown_topic
from txn_producer import TxnProducer

PACKAGING = REPOSITORY / "packaging"
ALERTS = PACKAGING / "prometheus-alerts.yml"
DASHBOARD = json.loads((PACKAGING / "grafana-dashboard.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
RULES = {
    rule["alert"]: rule
    for group in yaml.safe_load(ALERTS.read_text())["groups"]
    for rule in group["rules"]
}
# Prometheus adds these labels to every series.
TARGET = {"job": "penstock", "instance": "a:9644"}
KEYWORDS = {"and", "or", "unless"}


def dashboard_queries():
    """Each query, with the labels that its result is expected to have."""
    for target in (target for panel in PANELS for target in panel["targets"]):
        yield target["expr"], re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            query, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            yield query, [label]


def alert_queries():
    for rule in RULES.values():
        yield rule["expr"], re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))


def mistakes(query, shown, series):
    """What the query names that `series`, the label sets of each metric, does not have."""
    clause = r"\b(by|on) \(([^)]*)\)"
    groupings = [(word, set(names.split(", "))) for word, names in re.findall(clause, query)]
    bare = re.sub(rf"{clause}|\[[^]]*]", "", query)
    selectors = re.findall(r"\b([a-z_]\w*)\b(?!\s*\()(?:{([^}]*)})?", bare)
    selectors = [(name, matchers) for name, matchers in selectors if name not in KEYWORDS]
    assert selectors, query
    wanted = set(shown).union(*(names for _, names in groupings))
    for name, matchers in selectors:
        if name not in series:
            yield f"no metric {name}"
            continue
        matchers = re.findall(r'(\w+)(=~|!~|!=|=)"([^"]*)"', matchers)
        for label in wanted.union(label for label, _, _ in matchers) - series[name][0].keys():
            yield f"{name} has no label {label}"
        for label, _, value in matchers:
            if label not in TARGET and all(one.get(label) != value for one in series[name]):
                yield f"{name} has no {label}={value}"
    for names in (names for word, names in groupings if word == "by"):
        yield from (f"{label} is aggregated away" for label in set(shown) - names)


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """The series of a node that has used a little of every feature."""
    root = tmp_path_factory.mktemp("packaging")
    authority = Authority(root)
    settings = with_http(
        listener_security_protocol_map="PLAINTEXT:PLAINTEXT,CONTROLLER:SSL",
        ssl_keystore_location=authority.issue("CN=node").pem(),
        ssl_truststore_location=authority.path,
    )
    settings |= Directory(root / "bucket").settings()
    with Cluster(root, settings=settings) as cluster, cluster_in(root, "source") as source:
        node, topic, link = cluster.brokers[1], cluster.create(), Link(source, cluster)
        linked = link.topic()
        link.create().await_copied(linked)
        cluster.create(config=TIERED)
        write(cluster, topic, numbered(10))
        assert len(values(cluster, topic)) == 10
        client, group = RawClient(node), Group(node)
        assert client.refusal(unknown_topic(), wire.batch([b"lost"])) != wire.NONE
        eventually(lambda: group.commit(topic, 10) == wire.NONE, "the group commits")
        transactor = TxnProducer(node)
        transactor.write(transactor.create(), b"open")
        damaged = cluster.create()
        write(cluster, damaged, [b"flipped"])
        flip_value(node, damaged, b"flipped")
        client.fetch(damaged, 0)
        eventually(
            lambda: "penstock_damaged_records{" in get(node, "/metrics").text, "the damage is found"
        )
        # A long poll produces samples for the stage `wait`.
        client.fetch(topic, 10, wait_ms=20)
        # This route scans the page cache ten times as often as a scrape does.
        eventually(lambda: '"safe"' in get(node, "/api/cache").text, "its pace is known")
        eventually(lambda: Scrape(node).samples("link_stuck_partitions"), "the link is scanned")
        found = defaultdict(list, up=[TARGET])
        for family in Scrape(node).families:
            for sample in family.samples:
                found[sample.name].append(sample.labels | TARGET)
    return dict(found)


@pytest.mark.parametrize("queries", [dashboard_queries, alert_queries])
def test_every_metric_label_and_value_is_in_a_live_scrape(series, queries):
    found = {query: list(mistakes(query, shown, series)) for query, shown in queries()}
    assert len(found) > 15
    assert {query: wrong for query, wrong in found.items() if wrong} == {}


@pytest.mark.parametrize(
    "query, shown, mistake",
    [
        ("rate(penstock_bytes_total[5m])", [], "no metric penstock_bytes_total"),
        ('penstock_brokers{state="gone"}', [], "penstock_brokers has no state=gone"),
        ("sum by (topic) (penstock_ready)", [], "penstock_ready has no label topic"),
        ("penstock_ready", ["shard"], "penstock_ready has no label shard"),
        ("sum by (job) (penstock_log_bytes)", ["topic"], "topic is aggregated away"),
    ],
)
def test_a_wrong_query_would_be_noticed(series, query, shown, mistake):
    assert list(mistakes(query, shown, series)) == [mistake]


def test_the_dashboards_queries_are_valid_promql(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query, _ in dashboard_queries()]
    rules = [{"record": f"query_{n}", "expr": query} for n, query in enumerate(queries)]
    path = tmp_path / "rules.yml"
    path.write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(queries)} rules found" in promtool("check", "rules", path)
    declared = {variable["name"] for variable in DASHBOARD["templating"]["list"]}
    assert set(re.findall(r"\${?(\w+)", json.dumps(DASHBOARD))) == declared | {
        "__rate_interval",
        "__all",
    }


def test_panels_are_described_and_do_not_overlap():
    assert all(panel["title"] and panel["description"] for panel in PANELS)
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
    cells = [
        cell
        for at in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for cell in itertools.product(
            range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"])
        )
    ]
    assert len(cells) == len(set(cells))
    assert max(x for x, _ in cells) == 23


def test_the_rules_are_valid_and_each_says_what_to_do():
    assert f"{len(RULES)} rules found" in promtool("check", "rules", "--lint-fatal", ALERTS)
    for rule in RULES.values():
        assert rule["labels"]["severity"] in ("warning", "critical")
        assert rule["annotations"]["summary"] and rule["annotations"]["action"]


FLAT, ONE = "0x60", "1x60"
BUCKET = 'penstock_request_duration_seconds_bucket{api="Produce",le="%s"}'
EXPIRY = "penstock_certificate_expiry_timestamp_seconds"
FETCHED = 'penstock_fetched_bytes_total{source="%s"}'
# For each alert, and each series that it reads: an hour in which all is well, and one in which
# it is not. The notation is promtool's, with a sample a minute.
CASES = {
    "NodeDown": {"up": ("1x58 0 1", FLAT)},
    "NodeNotReady": {"penstock_ready": ("1x59 0", FLAT)},
    "NoController": {"penstock_active_controller": (ONE, FLAT)},
    "BrokerDown": {'penstock_brokers{state="down"}': ("0x57 1x2", ONE)},
    "PartitionsOffline": {"penstock_offline_partitions": (FLAT, "3x60")},
    "CertificateExpiring": {EXPIRY: (f"{22 * 86400}x60", f"{20 * 86400}x60")},
    "CertificateAboutToExpire": {EXPIRY: (f"{3 * 86400}x60", "86400x60")},
    "UnderMinIsr": {"penstock_under_min_isr_partitions": (FLAT, ONE)},
    "UnderReplicated": {"penstock_under_replicated_partitions": ("0x54 9x5", "9x60")},
    "IsrFlapping": {
        "penstock_isr_shrinks_total": ("0x56 40x3", "0+1x60"),
        "penstock_isr_expansions_total": ("0x58 40x1", "0+1x60"),
    },
    "UncleanElection": {"penstock_unclean_leader_elections_total": ("1x55 0x4", "0x55 1x4")},
    "DiskAlmostFull": {
        "penstock_disk_free_bytes": ("10x60", "4x60"),
        "penstock_disk_size_bytes": ("100x60", "100x60"),
    },
    "DiskFilling": {
        "penstock_disk_free_bytes": ("200x60", "250-2x60"),
        "penstock_disk_size_bytes": ("1000x60", "1000x60"),
    },
    "StorageErrors": {"penstock_storage_errors_total": ("5x60", "0x55 1x4")},
    "UploadsFailing": {"penstock_remote_failing_partitions": ("0x57 1x2", ONE)},
    "LinkStuck": {"penstock_link_stuck_partitions": ("0x57 1x2", ONE)},
    "LogDirHung": {"penstock_log_dir_hung": (FLAT, ONE)},
    "DamagedRecords": {"penstock_damaged_records": ("0x57 10x2", "10x60")},
    "DamageFound": {"penstock_damage_found_total": ("5x60", "0x55 1x4")},
    "ShardUnresponsive": {"penstock_shard_responsive": (ONE, FLAT)},
    "ShardSaturated": {"penstock_shard_cpu_seconds_total": ("0+45x60", "0+58x60")},
    "ShardStalling": {"penstock_shard_stalled_seconds_total": ("0+1x60", "0+6x60")},
    "ProduceSlow": {
        BUCKET % "0.262144": ("0+999x60", "0+900x60"),
        BUCKET % "1.048576": ("0+1000x60", "0+1000x60"),
        BUCKET % "+Inf": ("0+1000x60", "0+1000x60"),
    },
    "DescriptorsRunningOut": {
        "process_open_fds": ("50x60", "95x60"),
        "process_max_fds": ("100x60", "100x60"),
        'penstock_info{version="1"}': (ONE, ONE),
    },
    "GroupFallingOutOfCache": {
        'penstock_group_cache_seconds_left{group="slow"}': ("9000x60", "4000-60x60"),
        'penstock_group_cache_seconds_left{group="backfill"}': (FLAT, FLAT),
    },
    "CacheHitRateLow": {
        FETCHED % "disk": ("0+1000x60", "0+600000000x60"),
        FETCHED % "cache": ("0+1000x60", "0+600000000x60"),
    },
    "GroupFarBehind": {"penstock_group_lag_seconds": ("5x60", "1000+60x60")},
    "GroupLagGrowing": {"penstock_group_lag_records": ("900000-5000x60", "20000+5000x60")},
    "TransactionHoldsPartition": {"penstock_oldest_transaction_seconds": ("0+15x60", "0+60x60")},
    "SurveyIncomplete": {"penstock_survey_complete": ("1x55 0x4", FLAT)},
}


def test_each_alert_fires_on_its_fault_and_only_then(tmp_path):
    assert {f"Penstock{name}" for name in CASES} == RULES.keys()

    def hour(is_faulty):
        """Builds an hour of samples, in which each case is a cluster of its own."""
        inputs, checks = [], []
        for name, case in CASES.items():
            job = f'job="penstock-{name}"'
            for selector, hours in case.items():
                metric, _, labels = selector.rstrip("}").partition("{")
                labelled = f'{metric}{{{job},instance="a:9644",{labels}}}'
                inputs.append({"series": labelled, "values": hours[is_faulty]})
            firing = f'ALERTS{{alertname="Penstock{name}",alertstate="firing",{job}}}'
            check = {"expr": f"count({firing}) or vector(0)", "eval_time": "60m"}
            checks.append(check | {"exp_samples": [{"labels": "{}", "value": int(is_faulty)}]})
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}

    path = tmp_path / "tests.yml"
    tests = [hour(is_faulty=False), hour(is_faulty=True)]
    path.write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    assert "SUCCESS" in promtool("test", "rules", path)
