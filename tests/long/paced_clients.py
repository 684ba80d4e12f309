"""A producer and consumers of librdkafka that each keep to a rate, on threads of their own."""

import threading
import time

from confluent_kafka import Consumer, Producer

RECORD_BYTES = 32 << 10
TICK_SECONDS = 0.05


class Paced(threading.Thread):
    """Calls `step` with the number of records that are due at `rate` bytes a second."""

    def __init__(self, rate):
        super().__init__(daemon=True)
        self.rate, self.records, self.stopping = rate, 0, threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.stopping.set()
        self.join()

    def run(self):
        began = time.monotonic()
        while not self.stopping.wait(TICK_SECONDS):
            due = int((time.monotonic() - began) * self.rate / RECORD_BYTES) - self.records
            self.records += self.step(due) if due > 0 else 0
        self.close()


class PacedProducer(Paced):
    def __init__(self, cluster, topic, rate):
        super().__init__(rate)
        self.topic, self.producer = topic, Producer(cluster.client(linger_ms=20))

    def step(self, due):
        for _ in range(due):
            self.producer.produce(self.topic, bytes(RECORD_BYTES))
        self.producer.poll(0)
        return due

    def close(self):
        self.producer.flush(30)


class PacedConsumer(Paced):
    """The only member of `group`, which is also its client id. It starts at the end of the
    topic, and fetches little ahead."""

    def __init__(self, cluster, topic, group, rate, commit_seconds):
        super().__init__(rate)
        settings = cluster.client(
            group_id=group,
            client_id=group,
            auto_commit_interval_ms=commit_seconds * 1000,
            queued_max_messages_kbytes=1024,
            fetch_queue_backoff_ms=20,
        )
        self.consumer = Consumer(settings)
        self.consumer.subscribe([topic])

    def step(self, due):
        return sum(not message.error() for message in self.consumer.consume(min(due, 1000), 0))

    def close(self):
        self.consumer.close()
