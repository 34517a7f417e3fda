"""Keeps our log lines printable. ComfyUI's console raises on a character that it lacks, which ends its worker."""

import logging
import sys


def _printable(text: str) -> str:
    encoding = getattr(sys.stderr, "encoding", None) or "ascii"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class _Escape(logging.Handler):
    """Writes nothing. It sees each record before the host's handlers do."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args, record.name = _printable(record.getMessage()), None, _printable(record.name)
        if record.exc_info:
            record.exc_text = _printable(logging.Formatter().formatException(record.exc_info))
            record.exc_info = None  # Its frames hold the model, for as long as any handler keeps the record.


def escape_log_of(package: str) -> None:
    logging.getLogger(package).addHandler(_Escape())
