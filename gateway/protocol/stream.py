"""The byte stream beneath a WebSocket: writes never wait, and one task sends all that has gathered in one call."""

import contextlib
import math
import os

import trio

from tercet.bridge.tick import Tick

SEND_BYTES = 2**18
LINGER_SECONDS, QUIET_SECONDS = 2, 0.25
STREAM_ERRORS = (trio.BrokenResourceError, trio.ClosedResourceError, trio.BusyResourceError)


class BufferedStream(trio.abc.Stream):
    """A write is queued whole or not at all, so neither cancellation nor a slow peer can split a frame."""

    def __init__(self, transport: trio.abc.Stream, replay: bytes, max_queued_bytes: float = math.inf) -> None:
        """`replay` is what has already been read from `transport`."""
        self.transport = transport
        self.progressed = False
        """Set when bytes arrive, or a backlog shrinks."""
        self._replay, self._max_queued_bytes = replay, max_queued_bytes
        self._queue = bytearray()
        self._queued, self._sent = trio.lowlevel.ParkingLot(), trio.lowlevel.ParkingLot()
        self._writing, self._tick = trio.CancelScope(), Tick.shared()

    @property
    def queued_bytes(self) -> int:
        return len(self._queue)

    @property
    def dropped(self) -> bool:
        return self._writing.cancel_called

    def has_unread_input(self) -> bool:
        """Whether bytes, or the end of the stream, wait in the socket."""
        stream = self.transport.transport_stream if isinstance(self.transport, trio.SSLStream) else self.transport
        return isinstance(stream, trio.SocketStream) and (stream.socket.fileno() < 0 or stream.socket.is_readable())

    def write(self, data: bytes | bytearray) -> None:
        if len(self._queue) > self._max_queued_bytes:
            self.drop()
        elif not self.dropped:
            # With a queue, its writer is at work or has been called.
            if not self._queue and not self._tick.hold(self._flush):
                self._queued.unpark()
            self._queue += data

    async def room(self, below_bytes: int) -> None:
        """Waits until less than that is queued. With room, it is no checkpoint."""
        while len(self._queue) >= below_bytes:
            await self._sent.park()

    def drop(self) -> None:
        """Gives up on the peer: what is queued is lost, and the transport closes."""
        self._writing.cancel()
        self._queue.clear()
        self._sent.unpark_all()

    async def run_writer(self) -> None:
        with self._writing, contextlib.suppress(*STREAM_ERRORS):
            while True:
                if not self._queue:
                    await self._queued.park()
                chunk = self._queue[:SEND_BYTES]
                if (sent := self._send_nowait(chunk)) < len(chunk):
                    await self.transport.send_all(chunk[sent:])
                del self._queue[: len(chunk)]
                self.progressed = self.progressed or len(chunk) == SEND_BYTES
                self._sent.unpark_all()
        self.drop()
        await trio.aclose_forcefully(self.transport)

    def _flush(self) -> None:
        """Sends for a writer that is idle, which saves waking it."""
        if self._queued and self._queue:
            del self._queue[: self._send_nowait(self._queue)]
            self._sent.unpark_all()
            if self._queue:
                self._queued.unpark()

    def _send_nowait(self, data: bytearray) -> int:
        """It saves a pass through the scheduler. Whatever goes wrong, `send_all` meets it again."""
        try:
            return os.write(self.transport.socket.fileno(), data) if type(self.transport) is trio.SocketStream else 0
        except OSError:
            return 0

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await trio.lowlevel.checkpoint()
        self.write(bytes(data))

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        if self._replay:
            await trio.lowlevel.checkpoint()
            data, self._replay = self._replay, b""
            return data
        received = await self.transport.receive_some(max_bytes)
        self.progressed = True
        return received

    async def aclose(self) -> None:
        """The transport's owner closes it, once the last words are out."""
        await trio.lowlevel.checkpoint()


async def linger(stream: trio.abc.Stream) -> None:
    """Reads on until the peer is quiet. Closing a socket with unread input resets it, and loses the last words."""
    latest = trio.current_time() + LINGER_SECONDS
    with trio.move_on_after(QUIET_SECONDS) as patience, contextlib.suppress(*STREAM_ERRORS):
        if isinstance(stream, trio.abc.HalfCloseableStream):
            await stream.send_eof()
        while await stream.receive_some(SEND_BYTES):
            patience.deadline = min(latest, trio.current_time() + QUIET_SECONDS)
