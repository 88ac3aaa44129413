"""Log lines that are also data, for `--log json` and for handlers of the `pulsecast` logger."""

import logging

log = logging.getLogger("pulsecast")


def record(event: str, text: str, **fields: object) -> None:
    log.info("%s", text, extra={"fields": {"event": event, **fields}})
