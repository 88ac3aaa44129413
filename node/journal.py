"""Log lines that are also data, for `--log json` and for handlers of the `pulsecast` logger."""

import logging

from pulsecast.codec.text import printable
from pulsecast.protocol.wire.grants import DEFAULT

log = logging.getLogger("pulsecast")


def _keep_as_text(record: logging.LogRecord) -> bool:
    """A tensor's or a file's name could otherwise clear the screen, or forge a line."""
    if not (text := record.getMessage()).isprintable():
        record.msg, record.args = printable(text), ()
    return True


log.addFilter(_keep_as_text)


def record(event: str, text: str, model: str = DEFAULT, **fields: object) -> None:
    if model != DEFAULT:
        text, fields = f"{model}: {text}", {"model": model, **fields}
    log.info("%s", text, extra={"fields": {"event": event, **fields}})
