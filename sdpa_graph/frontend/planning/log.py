"""cuDNN frontend's log, which is here a line of JSON for each graph that is planned."""

import os
import sys
import warnings
from pathlib import Path


def log_graph(graph: object) -> None:
    level = os.environ.get("CUDNN_FRONTEND_LOG_INFO", "").strip()
    destination = os.environ.get("CUDNN_FRONTEND_LOG_FILE")
    if not destination or not level.isdecimal() or not int(level):
        return
    line = f"{graph!r}\n"
    if destination in ("stdout", "stderr"):
        getattr(sys, destination).write(line)
        return
    try:
        with Path(destination).open("a", encoding="utf-8") as log:
            log.write(line)
    except OSError as error:
        warnings.warn(f"CUDNN_FRONTEND_LOG_FILE cannot be written: {error}", stacklevel=2)
