"""The command's log, on standard error, as text or as one JSON object a line."""

import json
import logging

from perdure.cli.output import inert
from perdure.core import checks
from perdure.core.secrets import scrub
from perdure.core.views import iso


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return inert(scrub(super().format(record)))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "at": iso(record.created),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **{name: getattr(record, name, None) for name in ("task", "step", "operation")},
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return scrub(json.dumps({name: value for name, value in line.items() if value is not None}))


def set_up(level: str, *, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Text("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    # The level is set only for Perdure's logger: at the debug level, the providers' SDKs log whole requests.
    logging.getLogger("perdure").setLevel(checks.choice(level, "--log-level", ["DEBUG", "INFO", "WARNING", "ERROR"]))
