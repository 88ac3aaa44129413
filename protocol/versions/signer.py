"""The publisher's part of the core: numbering versions, heartbeats, and noticing a rival."""

import msgspec

from pulsecast.protocol.actions import Alarm, Outranked
from pulsecast.protocol.context import NEVER, Context
from pulsecast.protocol.history import History
from pulsecast.protocol.wire.identity import Key
from pulsecast.protocol.wire.records import Head, Order, sign_head


class Signer:
    """The part of a publisher's core that numbers versions and signs heartbeats."""

    def __init__(self, context: Context, history: History, key: Key, wall_clock_s: float) -> None:
        self.context = context
        self.key = key
        self.deadline = context.now
        self._history = history
        # Clock-based numbers keep a publisher that has lost its state ahead of its earlier self.
        now = context.grant.epochs.start + int(wall_clock_s)
        self._epoch = max(now, history.head.epoch + 1 if history.head else 1)
        self._heartbeat = int(wall_clock_s * 1000)
        self._offset_s = wall_clock_s - context.now  # which other trainers go by too
        self._foreign: tuple[Head, float] | None = None  # a later head, and when it was seen
        self._alarmed_at = -NEVER

    @property
    def _head(self) -> Head | None:
        """A replaced key's numbers may be anything, and its version is not vouched for again."""
        return None if self._history.is_inherited else self._history.head

    def next_order(self) -> Order:
        head = self._head
        if head and (head.epoch > self._epoch or (head.epoch == self._epoch and not self.leads)):
            self._epoch = head.epoch + 1
        return self._epoch, head.sequence + 1 if head else 1

    def next_heartbeat(self) -> int:
        head = self._head
        self._heartbeat = max(self._heartbeat, head.heartbeat if head else 0) + 1
        return self._heartbeat

    def published(self) -> None:
        self._foreign = None
        self.deadline = self.context.next_turn(self.context.settings.heartbeat_s, self._offset_s)

    def tick(self) -> None:
        context, history = self.context, self._history
        self.deadline = context.next_turn(context.settings.heartbeat_s, self._offset_s)
        if history.head is None or history.is_inherited:
            return
        if self._history.own and not self.leads:
            self._watch(history.head)
        elif self._history.own or history.applied is history.newest:
            beat = msgspec.structs.replace(history.head, heartbeat=self.next_heartbeat())
            history.advance(sign_head(beat, self.key), 0.0)

    @property
    def has_signed(self) -> bool:
        return self._history.own is not None

    @property
    def leads(self) -> bool:
        return self._history.own is not None and self._history.newest is self._history.own

    def _watch(self, head: Head) -> None:
        """A later head is either left over from an earlier run, or still being signed."""
        context = self.context
        if self._foreign is None:
            self._foreign = head, context.now
        elif self._foreign[0] != head:
            self._foreign = head, context.now
            if context.now > self._alarmed_at + 60:
                self._alarmed_at = context.now
                text = "another publisher is signing with this key; stop one of the two"
                context.actions.append(Alarm(text))
        elif context.now > self._foreign[1] + 2.5 * context.settings.heartbeat_s:
            self._foreign = None
            context.actions.append(Outranked())
