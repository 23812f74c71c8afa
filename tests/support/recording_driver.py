"""Stands in for an sm_90 GPU and its compiler, and records what would be launched."""

import ctypes
from contextlib import nullcontext

from sdpa_graph.backends import driver
from sdpa_graph.backends.store import Binary
from sdpa_graph.backends.triton import launcher

# A tensor that is passed by value is read, so addresses must be real.
_ZEROS = ctypes.create_string_buffer(2**16)


class RecordingDriver:
    """A launch is its kernel's source, its grid and the words of its parameters."""

    def __init__(self, monkeypatch):
        self.kernels, self.plans, self.launched = {}, 0, []
        monkeypatch.setattr(launcher, "driver", lambda: self)
        monkeypatch.setattr(launcher, "compile_sources", lambda *plan: tuple(self.compile(*plan)))
        monkeypatch.setattr(launcher, "_function", lambda _gpu, _image, name, _shared: name)
        monkeypatch.setattr(driver, "present_device", lambda: driver.Device(0, "sm_90", 132))

    def compile(self, plan, sources, _known):
        self.plans += 1
        for stage, source in zip(plan.stages, sources, strict=True):
            signature = [(each.type, each.multiple_of) for each in source.arguments]
            name = repr((stage.skeleton, stage.warps, source.text, signature))
            maps = stage.tensor_maps.values()
            count = len(signature) + len(stage.sizes) + sum(1 + 2 * len(x.shape) for x in maps) + 2
            number = self.kernels.setdefault(name, len(self.kernels))
            assembly = f".entry k({'.param ' * count})"
            yield Binary("", f"k{number}", b"", assembly, "", 0, 0, [x.block for x in maps], 0)

    def prepared_launch(self, function, programs, _threads, _shared, parameters, may_start_early):
        def launch():
            words = [ctypes.c_int64.from_address(at).value for at in parameters]
            self.launched.append((function, programs, words, may_start_early))

        return launch, ctypes.c_void_p()

    def encode_tensor_map(self, _destination, *description):
        self.launched.append(description)

    def current(self, _ordinal):
        return nullcontext()

    def current_test(self, _ordinal):
        return lambda: True

    def record(self, executable, positions):
        self.launched = []
        executable.run(
            {at: ctypes.addressof(_ZEROS) + 16 * (at + 1) for at in positions}, 1 << 50, 0
        )
        return executable.workspace_bytes, self.launched
