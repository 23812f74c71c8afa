"""Stands in for an sm_90 GPU and its compiler, and records what would be launched."""

import ctypes
from contextlib import nullcontext
from functools import cache
from itertools import count

from sdpa_graph.backends import driver
from sdpa_graph.backends.store import Binary
from sdpa_graph.backends.triton import launcher, residence

# A tensor that is passed by value is read, so addresses must be real.
_ZEROS = ctypes.create_string_buffer(2**16)
_MAPPED = []


class RecordingDriver:
    """A launch is its kernel's source, its grid and the words of its parameters."""

    def __init__(self, monkeypatch):
        self.kernels, self.plans, self.launched = {}, 0, []
        self.loaded, self._handles = {}, count(1)  # each module's kernel
        self.context, self.capturing, self.busy = ctypes.c_void_p(1), set(), set()
        monkeypatch.setattr(launcher, "driver", lambda: self)
        monkeypatch.setattr(launcher, "compile_sources", lambda *plan: tuple(self.compile(*plan)))
        monkeypatch.setattr(residence, "driver", lambda: self)
        monkeypatch.setattr(launcher, "residence_of", cache(residence.Residence))
        monkeypatch.setattr(driver, "present_device", lambda: driver.Device(0, "sm_90", 132))

    def compile(self, plan, sources, _known):
        self.plans += 1
        for stage, source in zip(plan.stages, sources, strict=True):
            signature = [(each.type, each.multiple_of) for each in source.arguments]
            name = repr((stage.skeleton, stage.warps, source.text, signature))
            maps = stage.tensor_maps.values()
            words = len(signature) + sum(1 + 2 * len(x.shape) for x in maps) + 2
            number = self.kernels.setdefault(name, len(self.kernels))
            assembly = f".entry k({'.param ' * words})"
            yield Binary("", f"k{number}", b"", assembly, "", 0, 0, [x.box for x in maps], 0)

    def prepared_launch(self, function, programs, _threads, _shared, parameters, may_start_early):
        def launch():
            words = [ctypes.c_int64.from_address(at).value for at in parameters]
            self.launched.append((function, programs, words, may_start_early))

        return launch, ctypes.c_void_p()

    def encode_tensor_map(self, _destination, *description):
        self.launched.append(description)

    def current(self, _ordinal):
        return nullcontext()

    def check(self, _name, status):
        assert not status

    def context_reader(self):
        return lambda: 0, self.context

    def capture_reader(self):
        stream, answer = ctypes.c_void_p(), ctypes.c_int()
        return lambda: setattr(answer, "value", stream.value in self.capturing), stream, answer

    def is_capturing(self, stream):
        return stream in self.capturing

    def is_idle(self, stream):
        assert stream not in self.capturing
        return stream not in self.busy

    def load(self, _ordinal, _image, name, _shared):
        self.loaded[handle := next(self._handles)] = name
        return handle, name

    def unload(self, module):
        del self.loaded[module]

    def allocate_mapped(self, _ordinal, size):
        _MAPPED.append(ctypes.create_string_buffer(size))
        return ctypes.addressof(_MAPPED[-1])

    def record(self, executable, positions):
        self.launched = []
        executable.run(
            {at: ctypes.addressof(_ZEROS) + 16 * (at + 1) for at in positions}, 1 << 50, 0
        )
        return executable.workspace_bytes, self.launched
