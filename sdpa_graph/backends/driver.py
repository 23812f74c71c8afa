"""The few CUDA and HIP driver calls that find a GPU, load a kernel and launch it."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache, cached_property, partial

TENSOR_MAP_BYTES = 128
# The handle that names another stream in each thread.
PER_THREAD_STREAM = 2

_PROCESSORS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76
_MAX_DYNAMIC_SHARED_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_RELAXED_CAPTURE = 2
_PORTABLE_AND_MAPPED = 0x1 | 0x2
# The first driver whose graphs can hold such a launch.
_CUDA_12_3 = 12030
_L2_PROMOTION_128_BYTES = 2
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
# Copies only move bytes, but the floats' types matter where TMA adds.
_TENSOR_MAP_TYPES = {"i8": 0, "fp8e4nv": 0, "fp8e5": 0, "fp16": 6, "fp32": 7, "bf16": 9}


@dataclass(frozen=True)
class Device:
    ordinal: int
    architecture: str  # a target's name, such as "sm_90"
    processors: int


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_int * 16))


class _LaunchConfig(ctypes.Structure):
    """CUDA's `CUlaunchConfig`."""

    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint32),
    )


_STARTS_EARLY = ctypes.pointer(_LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))


class Driver:
    """HIP's module API mirrors CUDA's, so one class serves both."""

    def __init__(self, library: ctypes.CDLL, is_cuda: bool) -> None:
        self._library = library
        self._is_cuda = is_cuda
        self._prefix = "cu" if is_cuda else "hip"
        self._contexts: dict[int, int | None] = {}

    def _call(self, name: str, *args: object) -> None:
        self.check(name, self._function(name)(*args))

    def _function(self, name: str) -> Callable[..., int]:
        function: Callable[..., int] = getattr(self._library, self._prefix + name)
        return function

    def check(self, name: str, status: int) -> None:
        if status:
            text = ctypes.c_char_p()
            if self._is_cuda:
                self._library.cuGetErrorString(status, byref(text))
            cause = text.value.decode() if text.value else f"error {status}"
            raise RuntimeError(f"the GPU driver's {self._prefix}{name} failed: {cause}")

    def device_count(self) -> int:
        count = c_int()
        self._call("DeviceGetCount", byref(count))
        return count.value

    def attribute(self, ordinal: int, attribute: int) -> int:
        value = c_int()
        self._call("DeviceGetAttribute", byref(value), attribute, ordinal)
        return value.value

    def context_reader(self) -> tuple[Callable[[], int], c_void_p]:
        """A function that finds the thread's current context, and where it puts it."""
        context = c_void_p()
        return partial(self._function("CtxGetCurrent"), byref(context)), context

    def capture_reader(self) -> tuple[Callable[[], int], c_void_p, c_int]:
        """A function that finds out whether a stream is capturing, that stream, and the answer."""
        stream, is_capturing = c_void_p(), c_int()
        read = partial(self._function("StreamIsCapturing"), stream, byref(is_capturing))
        return read, stream, is_capturing

    def is_capturing(self, stream: int) -> bool:
        """Also if the driver cannot tell, as for the default stream while another is capturing."""
        read, asked, is_capturing = self.capture_reader()
        asked.value = stream
        return bool(read() or is_capturing.value)

    def is_idle(self, stream: int) -> bool:
        """Never waits. The stream itself must not be capturing."""
        with self._beside_captures():
            return not self._function("StreamQuery")(c_void_p(stream))

    @contextmanager
    def _beside_captures(self) -> Iterator[None]:
        """Lets this thread make the calls that would otherwise spoil any CUDA graph's capture."""
        mode = c_int(_RELAXED_CAPTURE)
        self._call("ThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            self._call("ThreadExchangeStreamCaptureMode", byref(mode))

    def _primary_context(self, ordinal: int) -> int | None:
        if ordinal not in self._contexts:
            context = c_void_p()
            self._call("DevicePrimaryCtxRetain", byref(context), ordinal)
            self._contexts[ordinal] = context.value
        return self._contexts[ordinal]

    def _current_ordinal(self) -> int | None:
        read, context = self.context_reader()
        self.check("CtxGetCurrent", read())
        # With no context the next call fails, and users' `compute-sanitizer` runs report that.
        if not context:
            return None
        device = c_int()
        self._call("CtxGetDevice", byref(device))
        return device.value

    @contextmanager
    def current(self, ordinal: int) -> Iterator[None]:
        """Keeps the thread's context, a green one too, if it is the GPU's. Else the primary one."""
        if self._current_ordinal() == ordinal:
            yield
            return
        suffix = "_v2" if self._is_cuda else ""
        self._call(f"CtxPushCurrent{suffix}", c_void_p(self._primary_context(ordinal)))
        try:
            yield
        finally:
            self._call(f"CtxPopCurrent{suffix}", byref(c_void_p()))

    def allocate_mapped(self, ordinal: int, size: int) -> int:
        """The address of zeroed, page-locked host memory that any GPU's kernels can write.

        Kernels use the same address. The memory is never freed.
        """
        address = c_void_p()
        with self.current(ordinal), self._beside_captures():
            name = "MemHostAlloc" if self._is_cuda else "HostMalloc"
            self._call(name, byref(address), c_size_t(size), _PORTABLE_AND_MAPPED)
        ctypes.memset(address, 0, size)
        return address.value or 0

    def load(self, ordinal: int, image: bytes, name: str, shared_bytes: int) -> tuple[int, int]:
        """A module and its function, which runs in whichever context its stream belongs to."""
        module, function = c_void_p(), c_void_p()
        with self._beside_captures():
            if self._is_cuda:
                self._call("LibraryLoadData", byref(module), image, None, None, 0, None, None, 0)
                self._call("LibraryGetKernel", byref(function), module, name.encode())
                # Or else the first launch would load it into the context, and might wait.
                self._call("KernelGetFunction", byref(c_void_p()), function)
                limit = _MAX_DYNAMIC_SHARED_BYTES, shared_bytes
                self._call("KernelSetAttribute", *limit, function, ordinal)
            else:
                self._call("ModuleLoadData", byref(module), image)
                self._call("ModuleGetFunction", byref(function), module, name.encode())
        return module.value or 0, function.value or 0

    def unload(self, module: int) -> None:
        with self._beside_captures():
            self._call("LibraryUnload" if self._is_cuda else "ModuleUnload", c_void_p(module))

    def prepared_launch(
        self,
        function: int,
        programs: int,
        threads: int,
        shared_bytes: int,
        parameters: Sequence[int],
        may_start_early: bool,
    ) -> tuple[Callable[[], int], c_void_p]:
        """A function that launches and returns a status, and the stream that it launches on.

        Each call reads the stream and the memory at `parameters` anew. A kernel that starts early
        must itself wait for the one before it.
        """
        kernel, pointers = c_void_p(function), (c_void_p * len(parameters))(*parameters)
        if not self._is_cuda:
            sizes, stream = (programs, 1, 1, threads, 1, 1, shared_bytes), c_void_p()
            launch = self._library.hipModuleLaunchKernel
            return partial(launch, kernel, *sizes, stream, pointers, None), stream
        config = _LaunchConfig((programs, 1, 1), (threads, 1, 1), shared_bytes)
        if may_start_early and self._version >= _CUDA_12_3:
            config.attributes, config.attribute_count = _STARTS_EARLY, 1
        launch = self._library.cuLaunchKernelEx
        stream = c_void_p.from_buffer(config, _LaunchConfig.stream.offset)
        return partial(launch, byref(config), kernel, byref(pointers), None), stream

    @cached_property
    def _version(self) -> int:
        version = c_int()
        self._call("DriverGetVersion", byref(version))
        return version.value

    def encode_tensor_map(
        self,
        destination: int,
        address: int,
        element_type: str,
        shape: Sequence[int],
        byte_strides: Sequence[int],
        box: Sequence[int],
        swizzle_bytes: int,
    ) -> None:
        """Axes are given outermost first, and the last one is contiguous."""
        rank = len(shape)
        self._call(
            "TensorMapEncodeTiled",
            c_void_p(destination),
            _TENSOR_MAP_TYPES[element_type],
            rank,
            c_void_p(address),
            (c_uint64 * rank)(*shape[::-1]),
            (c_uint64 * rank)(*byte_strides[-2::-1]),
            (c_uint32 * rank)(*box[::-1]),
            (c_uint32 * rank)(*[1] * rank),
            0,  # no interleaving
            _SWIZZLES[swizzle_bytes],
            _L2_PROMOTION_128_BYTES,
            0,  # zeros outside the bounds
        )


@cache
def _cuda() -> Driver | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return None if library.cuInit(0) else Driver(library, is_cuda=True)


@cache
def driver() -> Driver:
    # On AMD, torch has loaded its own HIP runtime, and kernels must share that one.
    return _cuda() or Driver(ctypes.CDLL("libamdhip64.so"), is_cuda=False)


def present_device() -> Device | None:
    """The current GPU."""
    torch = sys.modules.get("torch")
    return find_device(torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0)


def find_device(ordinal: int) -> Device | None:
    """Imports no torch. An AMD GPU is seen once torch is imported."""
    torch = sys.modules.get("torch")
    if torch and torch.version.hip and 0 <= ordinal < torch.cuda.device_count():
        card = torch.cuda.get_device_properties(ordinal)
        return Device(ordinal, card.gcnArchName.partition(":")[0], card.multi_processor_count)
    cuda = _cuda()
    if cuda is None or not 0 <= ordinal < cuda.device_count():
        return None
    major, minor, processors = (
        cuda.attribute(ordinal, attribute)
        for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _PROCESSORS)
    )
    return Device(ordinal, f"sm_{major}{minor}", processors)
