"""What decides Triton's machine code besides its release, found without importing it."""

import hashlib
import os
import shutil
import subprocess
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

_ASSEMBLERS = "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"
_FILES = "TRITON_LIBDEVICE_PATH", "LLVM_PASS_PLUGIN_PATH", "TRITON_PLUGIN_PATHS"
# How the names of the other variables start. Those that only dump, log or cache are left out.
_OPTIONS = (
    *("PTXAS_OPTIONS", "DISABLE_PTXAS_OPT", "DISABLE_LLVM_OPT", "DISABLE_MMA_"),
    *("TRITON_OVERRIDE_ARCH", "TRITON_MOCK_PTX_VERSION", "TRITON_F32_DEFAULT"),
    *("TRITON_DISABLE_LINE_INFO", "LLVM_EXTRACT_DI_LOCAL_VARIABLES", "TRITON_ENABLE_ASAN"),
    *("TRITON_INSTRUMENTATION_MODE", "TRITON_ENABLE_EXPERIMENTAL_CONSAN", "ALLOW_LHS_TMEM_"),
    *("TRITON_HIP_USE_", "TRITON_SWAP_MIR", "AMDGCN_USE_", "AMDGCN_ANALYZE_", "AMDGCN_SCALARIZE_"),
)


def triton_origin() -> Path:
    package = find_spec("triton")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'triton'", name="triton")
    return Path(package.origin)


def toolchain_settings() -> list[tuple[str, object]]:
    """A file counts by its contents and not by its path, so that a store can be moved."""
    settings: dict[str, object] = dict(_shipped_sizes())
    for name, value in os.environ.copy().items():
        if name.startswith(_OPTIONS):
            settings[name] = value
        elif name in _ASSEMBLERS and (program := shutil.which(value)):  # or else Triton's own
            settings[name] = _identity(program, is_program=True)
        elif name in _FILES:
            settings[name] = [_identity(path, is_program=False) for path in value.split(":")]
    return sorted(settings.items())


@cache
def _shipped_sizes() -> dict[str, int]:
    """People copy another ptxas over Triton's. Hashing these would slow every warm start."""
    package = triton_origin().parent
    files = *package.glob("backends/nvidia/bin/ptxas*"), *package.glob("_C/libtriton*.so")
    return {file.name: file.stat().st_size for file in files}


def _identity(path: str, is_program: bool) -> tuple[str, bytes] | None:
    with suppress(OSError):
        status = Path(path).stat()
        return _read_identity(path, is_program, status.st_ino, status.st_size, status.st_ctime_ns)
    return None


@lru_cache(16)
def _read_identity(path: str, is_program: bool, *_revision: int) -> tuple[str, bytes]:
    """A program may be a script that starts another, so it is also asked for its version."""
    with Path(path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if not is_program:
        return digest, b""
    return digest, subprocess.run([path, "--version"], capture_output=True, check=False).stdout
