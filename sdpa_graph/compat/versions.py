"""The cuDNN release to report to scripts that gate features on it. No cuDNN is ever loaded."""

# Scripts also compare the text as a plain string, where "10.0.0" would sort below "9.13.0".
_MAJOR, _MINOR, _PATCH = 9, 29, 0


def backend_version() -> int:
    return 10_000 * _MAJOR + 100 * _MINOR + _PATCH


def backend_version_string() -> str:
    return f"{_MAJOR}.{_MINOR}.{_PATCH}"
