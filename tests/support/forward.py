"""Forward peers that share no code with the product."""

import contextlib
import gzip
import hashlib
import io
import socket
import struct
import sys
import threading
import uuid

import msgpack

from tests.support.programs import free_port

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

UNPACKING = {"strict_map_key": False, "unicode_errors": "surrogateescape", "max_buffer_size": 0}


def event_time(seconds, nanos=0):
    return msgpack.ExtType(0, struct.pack(">II", seconds, nanos))


def packb(value):
    return msgpack.packb(value, unicode_errors="surrogateescape")


def unpack_all(data):
    return list(msgpack.Unpacker(io.BytesIO(data), **UNPACKING))


def frame(records, tag="app", chunk="id", seconds=1_700_000_000):
    """A Forward-mode frame. With `chunk=None` it asks for no acknowledgement."""
    entries = [[event_time(seconds), record] for record in records]
    return packb([tag, entries, {"chunk": chunk}] if chunk else [tag, entries])


class ForwardClient:
    def __init__(self, address, timeout=30, tls=None):
        """`address` is a port on loopback, or the path of a Unix socket."""
        self.socket = socket.socket(socket.AF_INET if isinstance(address, int) else socket.AF_UNIX)
        self.socket.settimeout(timeout)
        self.socket.connect(("127.0.0.1", address) if isinstance(address, int) else str(address))
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="localhost")
        self._unpacker = msgpack.Unpacker(**UNPACKING)

    def write(self, data):
        self.socket.sendall(data)

    def read(self, timeout=None):
        """The next value; None once the connection is closed. Raises TimeoutError."""
        usual = self.socket.gettimeout()
        self.socket.settimeout(timeout or usual)
        try:
            while (value := next(self._unpacker, None)) is None:
                if not (data := self.socket.recv(65536)):
                    return None
                self._unpacker.feed(data)
            return value
        except ConnectionError:
            return None
        finally:
            self.socket.settimeout(usual)

    def greet(self, key, user="", password=""):
        """The handshake. True if it is let in."""

        def digest(*parts):
            return hashlib.sha512("".join(parts).encode(errors="surrogateescape")).hexdigest()

        _, helo = self.read()
        proofs = digest("salt", "client", helo["nonce"], key), digest(helo["auth"], user, password)
        self.write(packb(["PING", "client", "salt", proofs[0], user, proofs[1]]))
        _, accepted, _, host, proof = self.read()
        assert not accepted or proof == digest("salt", host, helo["nonce"], key)
        return accepted

    def send(self, records, **options):
        """True if the frame is acknowledged."""
        chunk_id = options.setdefault("chunk", uuid.uuid4().hex)
        self.write(frame(records, **options))
        return self.read() == {"ack": chunk_id}

    def close(self):
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class ForwardSink:
    """A next hop. `policy(tag, entries)` says what to do with a frame: "ack", "hold" (until `release`) or "close"."""

    def __init__(self, tls=None, path=None):
        """`path` is that of a Unix socket."""
        self.port, self._tls, self._path = free_port(), tls, path
        self.address = f"unix:{path}" if path else f"127.0.0.1:{self.port}"
        self.to = {"address": self.address}
        self.policy = lambda tag, entries: "ack"
        self.frames = []  # acknowledged: tag, entries, options, and the frame's bytes
        self.seen = 0  # frames, whatever became of them
        self.is_fluent_bit = True  # of two chunk ids it answers with the first, where Fluentd takes the last
        self.empty_frames = 0  # they are acknowledged at once, and noted nowhere else
        self._held, self._sockets, self._lock = [], [], threading.RLock()

    @property
    def entries(self):
        return [entry for _, entries, *_ in list(self.frames) if isinstance(entries, list) for entry in entries]

    @property
    def records(self):
        return [record for _, record in self.entries]

    def start(self):
        place, family = (str(self._path), socket.AF_UNIX) if self._path else (("127.0.0.1", self.port), socket.AF_INET)
        listener = socket.create_server(place, family=family, backlog=512)
        self._sockets.append(listener)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        return self

    def stop(self):
        """Like a crash: what it has not acknowledged is gone."""
        with self._lock:
            sockets, self._sockets, self._held = self._sockets, [], []
            for each in sockets:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
                each.close()

    def release(self, then=lambda tag, entries: "ack"):
        """Acknowledge what is held, and by default all that follows."""
        with self._lock:
            self.policy = then
            held, self._held = self._held, []
            for connection, received in held:
                self._acknowledge(connection, received)

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[listener.accept()[0], listener], daemon=True).start()

    def _serve(self, connection, listener):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            connection = stack.enter_context(self._tls.wrap_socket(connection, True) if self._tls else connection)
            with self._lock:
                if listener not in self._sockets:
                    return
                self._sockets.append(connection)
            unpacker, buffer, start = msgpack.Unpacker(**UNPACKING), bytearray(), 0
            while data := connection.recv(1 << 20):
                unpacker.feed(data)
                buffer += data
                for tag, entries, options in unpacker:
                    whole, size = bytes(buffer[: unpacker.tell() - start]), unpacker.tell() - start
                    del buffer[:size]
                    start += size
                    if options.get("compressed") in ("gzip", "zstd") and not options.get("fluent_signal"):
                        entries = unpack_all((gzip if options["compressed"] == "gzip" else zstd).decompress(entries))
                    if not entries:
                        self.empty_frames += 1
                        *_, pairs = msgpack.unpackb(whole, object_pairs_hook=list, unicode_errors="surrogateescape")
                        ids = [value for name, value in pairs if name == "chunk"]
                        connection.sendall(packb({"ack": ids[0 if self.is_fluent_bit else -1]}))
                        continue
                    with self._lock:
                        self.seen += 1
                        match self.policy(tag, entries):
                            case "close":
                                return
                            case "hold":
                                self._held.append((connection, (tag, entries, options, whole)))
                            case _:
                                self._acknowledge(connection, (tag, entries, options, whole))

    def _acknowledge(self, connection, received):
        self.frames.append(received)
        with contextlib.suppress(OSError):
            connection.sendall(packb({"ack": received[2]["chunk"]}))
