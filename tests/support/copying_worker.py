"""A consume-transform-produce loop: BOOTSTRAP SOURCE SINK NAME. It runs until it is killed."""

import os
import sys
import threading

from confluent_kafka import Consumer, KafkaException, Producer

bootstrap, source, sink, name = sys.argv[1:]
QUICK = {
    "bootstrap.servers": bootstrap,
    "log_level": 0,
    "reconnect.backoff.max.ms": 200,
    "topic.metadata.refresh.interval.ms": 500,
}


def persist(call, *arguments):
    """If the group coordinator that librdkafka remembers is down, send_offsets_to_transaction
    ignores its timeout until a connection opens or closes. A new producer ends that wait."""
    while True:
        watchdog = threading.Timer(8, os.execv, [sys.executable, sys.orig_argv])
        watchdog.start()
        try:
            return call(*arguments, 5)
        except KafkaException as error:
            if not error.args[0].retriable():
                raise
        finally:
            watchdog.cancel()


def copy():
    """Copies records in transactions. After an error, copying resumes at the committed offsets."""
    producer = Producer(QUICK | {"transactional.id": name, "transaction.timeout.ms": 20_000})
    persist(producer.init_transactions)
    membership = {"group.id": source, "session.timeout.ms": 2000, "heartbeat.interval.ms": 200}
    reading = {"enable.auto.commit": False, "auto.offset.reset": "earliest"}
    consumer = Consumer(QUICK | membership | reading)
    # Records read before a rebalance may belong to another member by now.
    batch = []
    consumer.subscribe([source], on_revoke=lambda *_: batch.clear())
    try:
        while True:
            message = consumer.poll(0.05)
            if message is not None and not message.error():
                batch.append(message)
            if len(batch) >= 20 or (batch and message is None):
                producer.begin_transaction()
                for read in batch:
                    producer.produce(sink, b"copy of " + read.value(), key=read.value())
                offsets = consumer.position(consumer.assignment())
                persist(
                    producer.send_offsets_to_transaction,
                    offsets,
                    consumer.consumer_group_metadata(),
                )
                persist(producer.commit_transaction)
                batch.clear()
    finally:
        consumer.close()


while True:
    try:
        copy()
    except KafkaException as error:
        print(error, flush=True)
