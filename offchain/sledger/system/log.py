"""The one log. Each line names its event, which the JSON log gives as a key beside its other fields."""

import json
import logging
import time
from collections.abc import Callable
from functools import partial

from sledger.protocol.units import format_time

_logger = logging.getLogger("sledger")


def _write(level: int, event: str, message: str, cause: Exception | None = None, /, **fields: object) -> None:
    """A `cause` is logged with its traceback."""
    _logger.log(level, "%s", message, exc_info=cause, extra={"fields": {"event": event, **fields}})


Write = Callable[..., None]
info = partial(_write, logging.INFO)
warning = partial(_write, logging.WARNING)
error = partial(_write, logging.ERROR)
critical = partial(_write, logging.CRITICAL)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": format_time(int(record.created)),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **vars(record).get("fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start(*, as_json: bool) -> None:
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    text.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else text)
    logging.basicConfig(handlers=[handler])
    _logger.setLevel(logging.INFO)
