"""One plain line for each event, or one JSON object, and nothing from libraries."""

import json
import logging
import sys
from datetime import datetime


class _Lines(logging.Formatter):
    """Log records as one line each, in text or JSON."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when, text = datetime.fromtimestamp(record.created).astimezone(), record.getMessage()
        if record.exc_info:
            text += "\n" + self.formatException(record.exc_info)
        level = record.levelname.lower()
        if self._as_json:
            fields = {"time": when.isoformat(timespec="milliseconds"), "level": level}
            return json.dumps(fields | {"message": text} | getattr(record, "fields", {}))
        label = f"{level}: " if record.levelno > logging.INFO else ""
        return f"{when:%H:%M:%S} {label}{text}"


class _ToStderr(logging.Handler):
    """Looks `sys.stderr` up each time, so that a progress bar can put lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:  # a node must outlive whoever was reading its log
            return


def silence() -> None:
    logging.getLogger().handlers = [logging.NullHandler()]
    logging.captureWarnings(True)


def set_up(log_format: str, verbose: bool) -> None:
    handler = _ToStderr()
    handler.setFormatter(_Lines(log_format == "json"))
    silence()
    ours = logging.getLogger("pulsecast")
    ours.handlers = [handler]
    ours.setLevel(logging.DEBUG if verbose else logging.INFO)
