"""A service's log: one line for each event, on standard error, as text or as JSON."""

import json
import logging
import time

from sledger.protocol.units import format_time

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _JsonFormatter(logging.Formatter):
    """What a caller passes as `extra` becomes keys, `event` above all."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": format_time(int(record.created)),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def start_logging(*, as_json: bool) -> None:
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    text.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else text)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("sledger").setLevel(logging.INFO)
