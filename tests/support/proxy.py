"""A proxy in front of one node, which shows the produces that pass and can tamper with them."""

import contextlib
import socket
import struct
import threading
from types import SimpleNamespace

from wire import Reply, batch, pack

PRODUCE, FETCH, API_VERSIONS = 0, 1, 18


def records(data):
    """The keys and values of an uncompressed batch."""
    reply = Reply(data[61:])

    def varint():
        number = shift = 0
        while (byte := reply.take("B")[0]) >= 0x80:
            number, shift = number | (byte & 0x7F) << shift, shift + 7
        number |= byte << shift
        return number >> 1 ^ -(number & 1)

    def sized():
        size = varint()
        return None if size < 0 else reply.take(f"{size}s")[0]

    while reply.at < len(reply.data):
        varint(), reply.take("b"), varint(), varint()
        yield sized(), sized()
        varint()


class Proxy:
    """The proxy caps Produce and Fetch at `newest`, because it parses no flexible version."""

    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.reset()

    def reset(self):
        self.newest = {PRODUCE: 8, FETCH: 11}
        self.versions, self.batches = set(), []
        self.tamper = None  # Rewrites the values of the next batch of three or more records.
        self.garble = None  # This API's next response claims an array of two billion elements.

    def put_before(self, node):
        node.configure({"advertised.listeners": f"PLAINTEXT://{self.address}"})
        threading.Thread(target=self._accept, args=[node], daemon=True).start()

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def _accept(self, node):
        with contextlib.suppress(OSError):
            while client := self.listener.accept()[0]:
                try:
                    broker = socket.create_connection((node.host, node.port))
                except OSError:
                    client.close()
                    continue
                awaited = {}
                for ends in (client, broker, self._request), (broker, client, self._response):
                    threading.Thread(target=self._copy, args=[*ends, awaited], daemon=True).start()

    def _copy(self, source, sink, edit, awaited):
        with contextlib.suppress(OSError, struct.error), source.makefile("rb") as stream:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                frame = edit(stream.read(*struct.unpack(">i", stream.read(4))), awaited)
                sink.sendall(pack("i", len(frame)) + frame)
        with contextlib.suppress(OSError), sink:
            sink.shutdown(socket.SHUT_RDWR)

    def _response(self, frame, awaited):
        api = awaited.pop(frame[:4], None)
        if api in (PRODUCE, FETCH):
            return frame[:4] + bytes(10 if api == FETCH else 0) + pack("i", 2**31 - 1)
        if api != API_VERSIONS:
            return frame
        apis = struct.iter_unpack(">hhh", frame[10:])
        capped = (pack("hhh", api, low, self.newest.get(api, high)) for api, low, high in apis)
        return frame[:10] + b"".join(capped)

    def _request(self, frame, awaited):
        request = Reply(frame)
        api, version, _ = request.take("hhi")
        self.versions.add((api, version))
        if (api, version) == (API_VERSIONS, 0):
            awaited[frame[4:8]] = api
        if api == self.garble:
            awaited[frame[4:8]], self.garble = api, None
        if api != PRODUCE:
            return frame
        request.sized("h"), request.sized("h")
        acks, _, _ = request.take("hii")
        topic = request.sized("h").decode()
        [count] = request.take("i")
        edited = frame[: request.at]
        for _ in range(count):
            [partition], data = request.take("i"), request.sized("i")
            producer, _, _, size = struct.unpack_from(">qhii", data, 43)
            seen = {"acks": acks, "topic": topic, "partition": partition, "producer": producer}
            self.batches.append(SimpleNamespace(data=data, codec=data[22] & 7, count=size, **seen))
            if self.tamper and size >= 3:
                data, self.tamper = batch(self.tamper([v for _, v in records(data)])), None
            edited += pack("ii", partition, len(data)) + data
        return edited
