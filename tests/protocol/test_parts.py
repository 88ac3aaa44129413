"""A piece that is spread over a link's connections."""

import random

import pytest

from pulsecast.node.net.framing import Chunker, Outbox, Reassembler
from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.wire import messages, parts
from pulsecast.protocol.wire.messages import Piece, PiecePart, Ping, Priority


def piece(size, index=0):
    return Piece(bytes(32), index, random.Random(index).randbytes(size))


def test_parts_of_several_pieces_are_joined_in_any_order():
    pieces = [piece(size, index) for index, size in enumerate((28_000, 117_001, 4 << 20))]
    sent = [p for n, each in enumerate(pieces) for p in parts.split(n, messages.encode(each), 6)]
    assert [part.count for part in sent] == [2] * 2 + [6] * 12
    random.Random(0).shuffle(sent)
    joiner = parts.PieceJoiner()
    joined = [joiner.add(messages.decode(messages.encode(part))) for part in sent]
    assert sorted((messages.decode(x) for x in joined if x), key=lambda p: p.index) == pieces


@pytest.mark.parametrize(("index", "count"), [(0, 2), (2, 2), (1, 3), (0, 0)])
def test_parts_that_do_not_fit_are_the_senders_fault(index, count):
    joiner = parts.PieceJoiner()
    joiner.add(PiecePart(7, 0, 2, memoryview(b"a")))
    with pytest.raises(PeerError, match="do not fit"):
        joiner.add(PiecePart(7, index, count, memoryview(b"b")))


@pytest.mark.parametrize("size", [0, 1 << 20])
def test_parts_that_are_never_completed_are_forgotten_oldest_first(size):
    joiner, data = parts.PieceJoiner(), memoryview(bytes(size))
    count = parts.MAX_WAITING_BYTES // (size + parts.UPKEEP_BYTES) + 1
    for number in range(count):
        joiner.add(PiecePart(number, 0, 2, data))
    assert joiner.add(PiecePart(count - 1, 1, 2, memoryview(b"end"))) == bytes(size) + b"end"
    assert joiner.add(PiecePart(0, 1, 2, memoryview(b"end"))) is None


def test_a_waiting_part_does_not_keep_the_message_that_it_came_in():
    joiner, message = parts.PieceJoiner(), messages.encode(PiecePart(7, 0, 2, memoryview(b"a")))
    joiner.add(messages.decode(message))
    message.clear()  # which raises while any view of it is alive
    assert joiner.add(PiecePart(7, 1, 2, memoryview(b"b"))) == b"ab"


def test_each_connection_takes_one_part_and_the_clear_one_only_control():
    outbox = Outbox()
    for part in parts.split(0, messages.encode(piece(60_000)), 3):
        outbox.put(
            Priority.PIECE, messages.encode_in_parts(part), b"" if part.index == 2 else None, True
        )
    outbox.put(Priority.CONTROL, messages.encode_in_parts(Ping(1)), None)

    def taken(*priorities):
        batch = Chunker(outbox).take(1 << 20, *priorities)
        return [
            messages.decode(m) for m in Reassembler().feed(b"".join(batch.runs))
        ], batch.finished

    assert taken(Priority.CONTROL, Priority.CONTROL) == ([Ping(1)], [])
    for index in range(3):
        (part,), finished = taken(Priority.PIECE)
        assert (part.index, finished) == (index, [(b"", Priority.PIECE)] * (index == 2))
