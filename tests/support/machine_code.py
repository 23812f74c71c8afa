"""What NVIDIA's tools say of a kernel for sm_90."""

import re
import subprocess

from triton import knobs


def assembler_log(binary, folder):
    (folder / "kernel.ptx").write_text(binary.assembly)
    command = [knobs.nvidia.ptxas.path, "-v", "--fmad=false", "--gpu-name=sm_90a", "kernel.ptx"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


def instructions(binary, folder):
    """By address."""
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(binary.image)
    listing = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True)
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)
    return {int(address, 16): text for address, text in lines}
