"""`penstock drill`: each shows its damage, and no other."""

import os
import re
import signal

from benchmark import damage, errors
from cluster import eventually


def drill(bench, name):
    outcome = bench.json(name, "drill")
    assert outcome["drill"] == name and outcome["failed"] == outcome["corrupt"] == 0
    assert outcome["acknowledged"] > outcome["lost"] and outcome["longest_pause_ms"] > 0
    for act in outcome["acts"]:
        assert "fault" in [event["kind"] for event in act["timeline"]]
        assert act["timeline"][-1]["acknowledged"] == act["acknowledged"]
    return outcome


def acknowledged_at(outcome, words):
    return next(e["acknowledged"] for e in outcome["acts"][0]["timeline"] if words in e["text"])


def test_acks_0_loses_what_a_hung_leader_never_read(bench):
    outcome = drill(bench, "acks-0")
    assert outcome["lost"] >= 150 and outcome["duplicated"] == 0
    assert outcome["recommended_settings"]["acks"] == "all"


def test_acks_1_loses_what_the_followers_had_not_copied(bench):
    outcome = drill(bench, "acks-1")
    assert outcome["lost"] >= 150
    assert outcome["recommended_settings"]["acks"] == "all"


def test_a_retry_after_a_lost_reply_writes_records_twice(bench):
    outcome = drill(bench, "retries")
    assert outcome["duplicated"] > 0 and outcome["lost"] == 0
    assert outcome["recommended_settings"] == {"enable.idempotence": "true"}


def test_an_unclean_election_loses_what_the_stale_replica_lacked(bench):
    outcome = drill(bench, "unclean-election")
    assert 150 <= outcome["lost"] < acknowledged_at(outcome, "the producer stops") - 300
    assert outcome["recommended_settings"]["unclean.leader.election.enable"] == "false"


def test_two_replicas_with_a_minimum_of_two_stop_writes_where_three_go_on(bench):
    outcome = drill(bench, "min-isr")
    two, three = outcome["acts"]
    assert errors(two) >= {"NotEnoughReplicas", "NotLeaderOrFollower"}
    assert acknowledged_at(outcome, "has restarted") == acknowledged_at(outcome, "may not lead")
    timeline = [e for e in three["timeline"] if e["kind"] in ("fault", "repair")]
    assert [e["kind"] for e in timeline] == ["fault", "repair"] * 2
    for down, back in timeline[:2], timeline[2:]:
        assert back["acknowledged"] >= down["acknowledged"] + 150
    assert damage(outcome) == [0, 0, 0]


def test_a_hung_disk_costs_a_pause_and_no_record(bench):
    outcome = drill(bench, "hung-disk")
    before = acknowledged_at(outcome, "hangs")
    assert acknowledged_at(outcome, "still runs") >= before + 150
    assert damage(outcome) == [0, 0, 0]


def test_a_damaged_segment_is_repaired_and_costs_no_record(bench):
    outcome = drill(bench, "damaged-segment")
    assert acknowledged_at(outcome, "has restored") < outcome["acknowledged"]
    assert damage(outcome) == [0, 0, 0]


def test_a_lost_quorum_is_recovered_from_its_survivor_and_costs_no_record(bench):
    outcome = drill(bench, "quorum-loss")
    before = acknowledged_at(outcome, "recover-quorum")
    assert acknowledged_at(outcome, "have their votes back") >= before + 150
    assert damage(outcome) == [0, 0, 0]


def test_the_safe_settings_lose_and_repeat_nothing_through_every_fault(bench):
    outcome = drill(bench, "safe")
    batch_summary = " ".join(event["text"] for event in outcome["acts"][0]["timeline"])
    for fault in "the leader, hangs", "a follower, hangs", "is lost with", "is not elected":
        assert fault in batch_summary
    assert damage(outcome) == [0, 0, 0]


def test_the_timeline_ends_with_the_counts_and_the_settings_that_would_have_helped(bench):
    text = bench.text("retries", "drill")
    assert re.search(r"\d\.\d\d s +[\d,]+ +fault +a response from node \d", text)
    assert re.search(r"^Lost +0\nDuplicated +[1-9]", text, re.MULTILINE)
    assert text.endswith("prevent the damage:\n  enable.idempotence=true\n")


def test_ctrl_c_leaves_no_node_and_no_file(bench):
    process = bench.spawn("safe", "drill")
    eventually(bench.brokers, "a node starts")
    os.killpg(process.pid, signal.SIGINT)
    bench.finish(process, 1)
    assert "interrupted" in process.err.read_text()


def test_an_unknown_drill_is_answered_with_those_there_are(bench):
    assert "unclean-election" in bench.refusal("earthquake", "drill")
