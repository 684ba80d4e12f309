"""An idempotent producer that writes to one partition throughout a test, and checks the result."""

import threading

from confluent_kafka import Producer

from clients import numbered, values
from cluster import eventually

MAX_RECORDS = 200_000


class Load:
    """A steady stream of numbered records, in many small batches so that several are in flight."""

    def __init__(self, cluster, topic):
        self.sent, self.acknowledged, self.failures, self.complaints = 0, [], [], []
        self.cluster, self.topic, self.stopping = cluster, topic, threading.Event()
        # Short timeouts make the producer leave a silent node and retry what may be written.
        settings = cluster.client(
            enable_idempotence=True,
            linger_ms=1,
            request_timeout_ms=1000,
            socket_timeout_ms=1500,
            socket_connection_setup_timeout_ms=1000,
            topic_metadata_refresh_interval_ms=500,
            retry_backoff_max_ms=200,
            reconnect_backoff_max_ms=500,
            queue_buffering_max_messages=MAX_RECORDS,
            batch_num_messages=200,
            debug="eos,msg",
        )
        # librdkafka hides a sequence error that it can recover from, except in this log.
        self.producer = Producer(
            settings | {"log_level": 7, "logger": self, "error_cb": self.on_error}
        )
        self.thread = threading.Thread(target=self.run)
        self.thread.start()

    def log(self, _level, template, *arguments):
        line = template % arguments
        if "out of order sequence" in line.lower():
            self.complaints.append(line)

    def on_error(self, error):
        if error.fatal():
            self.failures.append(error)

    def on_delivery(self, error, message):
        if error:
            self.failures.append(error)
        else:
            self.acknowledged.append((message.offset(), message.value()))

    def run(self):
        try:
            while self.sent < MAX_RECORDS and not self.stopping.wait(0.005):
                for value in numbered(5, self.sent):
                    self.producer.produce(
                        self.topic.name, value, partition=0, on_delivery=self.on_delivery
                    )
                    self.sent += 1
                self.producer.poll(0)
        except Exception as error:
            self.failures.append(error)

    def await_progress(self):
        """Waits for the acknowledgement of records that have not been sent yet."""
        goal = self.sent + 100
        eventually(lambda: self.failures or len(self.acknowledged) >= goal, "writes go on")
        assert self.failures == []

    def stop(self):
        self.stopping.set()
        self.thread.join()

    def check(self):
        """Stops. Every record must have been acknowledged, and be in the log once and in order."""
        self.await_progress()
        self.stop()
        assert self.producer.flush(60) == 0
        assert (self.failures, self.complaints) == ([], [])
        assert sorted(self.acknowledged) == list(enumerate(numbered(self.sent)))
        assert values(self.cluster, self.topic.name) == numbered(self.sent)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
