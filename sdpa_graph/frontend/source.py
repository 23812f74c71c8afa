"""Finds the line of the user's program that is building the graph."""

import inspect
import linecache

_OWN_PACKAGES = "sdpa_graph.frontend.", "sdpa_graph.compat."


def user_line() -> str:
    frame = inspect.currentframe()
    while frame and f"{frame.f_globals.get('__name__')}".startswith(_OWN_PACKAGES):
        frame = frame.f_back
    if frame is None:
        return ""
    path, number = frame.f_code.co_filename, frame.f_lineno
    text = linecache.getline(path, number).strip()
    return f"{path}:{number}: {text}" if text else f"{path}:{number}"
