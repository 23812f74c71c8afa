"""cuDNN frontend's `Graph`: declared on torch tensors in a `with` block, then called."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from sdpa_graph.compat.recorder import NODE_METHODS, Recorder, is_array
from sdpa_graph.escaping import printable
from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.enums import HeurMode
from sdpa_graph.frontend.launching.overrides import Shapes, Uids, read_overrides
from sdpa_graph.frontend.pygraph import PyGraph, executor_of

if TYPE_CHECKING:
    import torch

Handle: TypeAlias = int | Literal["auto"] | None

_OWN_STEPS = frozenset(
    (
        *("validate", "build_operation_graph", "create_execution_plans", "check_support"),
        *("build", "build_plans", "build_plan_at_index", "execute", "execute_plan_at_index"),
    )
)


class Graph:
    """A `pygraph` whose node methods also take torch tensors, and which is built on exit.

    `inputs` and `outputs` are as in `set_io_tuples`. `handle="auto"` launches on torch's current
    stream. Other keyword arguments go to `pygraph`.
    """

    def __init__(
        self,
        *,
        handle: Handle = None,
        inputs: Sequence[object] | None = None,
        outputs: Sequence[object] | None = None,
        heuristics: Sequence[HeurMode] | None = None,
        workspace_alloc: bool = True,
        **pygraph_arguments: Any,
    ) -> None:
        self._handle = handle
        self._heuristics = _listed(heuristics, "heuristics") or (HeurMode.A, HeurMode.FALLBACK)
        self._allocates_workspace = workspace_alloc
        self._pygraph_arguments = pygraph_arguments
        self._keys = _listed(inputs, "inputs"), _listed(outputs, "outputs")
        self._io_tuples: tuple[list[GraphTensor], list[GraphTensor]] | None = None
        self._recorder: Recorder | None = None
        self._has_exited = False

    def __enter__(self) -> Self:
        if self._recorder is not None:
            raise RuntimeError("this Graph has had its with block: make a new one")
        self._recorder = Recorder(PyGraph(**self._pygraph_arguments))
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self._recorder = None
            return
        self._has_exited = True
        self._built()
        if any(self._keys):
            self.set_io_tuples(*self._keys)
        self._keys = (), ()  # they may be large tensors

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(PyGraph, name):
            raise AttributeError(f"Graph has no attribute {name!r}")
        if name in _OWN_STEPS:
            raise RuntimeError(f"Graph builds and executes itself: to call {name}, use a pygraph")
        if self._recorder is None:
            raise AttributeError(f"Graph has no attribute {name!r} before its with block")
        if name in NODE_METHODS:
            return partial(self._recorder.add_node, name)
        return getattr(self._recorder.graph, name)

    def set_io_tuples(self, inputs: Sequence[object], outputs: Sequence[object]) -> None:
        """Orders the arguments and the results of a call.

        An entry is `"<node>::<keyword or position>"`, a tensor's name or uid, the tensor, or the
        torch tensor that declared it. A result that is among `inputs` is written in place.
        """
        keys = _listed(inputs, "inputs"), _listed(outputs, "outputs")
        if not self._has_exited:
            self._keys = keys
            return
        recorder = self._built()
        taken, returned = _found(recorder, keys[0], "inputs"), _found(recorder, keys[1], "outputs")
        _check_cover(recorder, taken, returned)
        self._io_tuples = taken, returned

    def __call__(
        self,
        *buffers: Any,
        handle: Handle = None,
        workspace: object = None,
        override_uids: Uids = None,
        override_shapes: Shapes = None,
        override_strides: Shapes = None,
    ) -> Any:
        """Takes a buffer for each of `inputs`, and returns the one output or a list of them.

        Or takes a dict, keyed as in `set_io_tuples`, adds the outputs it lacks, and returns it.
        """
        recorder = self._built()
        overrides = override_uids, override_shapes, override_strides
        run = partial(self._run, recorder.graph, handle, workspace, overrides)
        if len(buffers) == 1 and isinstance(buffers[0], dict):
            given, missing = _read_dict(recorder, buffers[0])
            buffers[0].update(zip(missing.values(), run(given, list(missing)), strict=True))
            return buffers[0]
        if self._io_tuples is None:
            raise ValueError("the arguments have no order: call set_io_tuples, or pass a dict")
        inputs, outputs = self._io_tuples
        if len(buffers) != len(inputs):
            raise ValueError(f"the graph takes {len(inputs)} inputs, but was given {len(buffers)}")
        results = run(dict(zip(inputs, buffers, strict=True)), outputs)
        return results[0] if len(results) == 1 else results

    def _built(self) -> Recorder:
        if self._recorder is None or not self._has_exited:
            raise RuntimeError("a Graph can be called only after its with block has ended")
        if not self._recorder.graph.get_execution_plan_count():  # any setter discards the plans
            self._recorder.graph.build(self._heuristics)
        return self._recorder

    def _run(
        self,
        graph: PyGraph,
        handle: Handle,
        workspace: object,
        overrides: tuple[Uids, Shapes, Shapes],
        given: dict[GraphTensor, object],
        outputs: Sequence[GraphTensor],
    ) -> list[torch.Tensor]:
        from sdpa_graph.compat.buffers import allocate

        handle = self._handle if handle is None else handle
        if handle is None:
            raise RuntimeError('there is no handle: pass one, or "auto", to Graph or to the call')
        if workspace is None and not self._allocates_workspace:
            raise RuntimeError("workspace_alloc is False, so the call needs a workspace")
        if handle == "auto":
            handle = None  # a pygraph with no handle launches on torch's current stream
        executor = executor_of(graph)
        sized = executor.sized(executor.compilation.plan, read_overrides(*overrides))
        # Calls on different streams may overlap, so each has a workspace of its own.
        size = sized.workspace_bytes if workspace is None else 0
        results, own_workspace = allocate(sized, given, outputs, size, handle)
        pack = given | dict(zip(outputs, results, strict=True))
        graph.execute(pack, own_workspace if workspace is None else workspace, handle, *overrides)
        return results


def _listed(entries: Sequence[Any] | None, argument: str) -> tuple[Any, ...]:
    if not isinstance(entries, list | tuple | None):
        raise ValueError(f"{argument} must be a list or a tuple, not {type(entries).__name__}")
    return tuple(entries or ())


def _found(recorder: Recorder, keys: Sequence[object], argument: str) -> list[GraphTensor]:
    tensors = []
    for index, key in enumerate(keys):
        entry = f"{argument}[{index}]" + (f", {key!r}," if isinstance(key, str | int) else "")
        tensor = recorder.find(key, is_result=argument == "outputs")
        if tensor is None:
            known = ", ".join(_call_names(recorder).values())
            raise ValueError(f"{entry} does not single out a tensor that has a buffer: {known}")
        if tensor.get_is_virtual():
            raise ValueError(f"{entry} is virtual: call set_output(True) on it, or leave it out")
        tensors.append(tensor)
    return tensors


def _check_cover(recorder: Recorder, inputs: list[GraphTensor], outputs: list[GraphTensor]) -> None:
    """Each buffer must be listed once, and only a result can be allocated and returned."""
    names, listed = _call_names(recorder), [*inputs, *outputs]
    results = {slot.view for slot in recorder.signature.slots if slot.is_output}
    faults = {
        "listed twice": [tensor for tensor in names if listed.count(tensor) > 1],
        "in neither inputs nor outputs": [tensor for tensor in names if tensor not in listed],
        "in outputs, but computed by no node": [each for each in outputs if each not in results],
    }
    messages = [
        f"{fault}: {', '.join(names.get(tensor, repr(tensor)) for tensor in tensors)}"
        for fault, tensors in faults.items()
        if tensors
    ]
    if messages:
        raise ValueError("; ".join(messages))


def _read_dict(
    recorder: Recorder, buffers: Mapping[Any, object]
) -> tuple[dict[GraphTensor, object], dict[GraphTensor, str]]:
    """The given buffers by tensor, and the key to add for each output that has none."""
    names = _call_names(recorder)
    given: dict[GraphTensor, object] = {}
    for key, buffer in buffers.items():
        tensor = recorder.find(key)
        if tensor in names and buffer is not None:
            if not is_array(buffer):
                raise RuntimeError(
                    f"{names[tensor]} must be a torch tensor or a DLPack array, "
                    f"not {type(buffer).__name__}"
                )
            given[tensor] = buffer
    missing = [slot for slot in recorder.signature.slots if slot.view not in given]
    if inputs := [names[slot.view] for slot in missing if not slot.is_output]:
        raise RuntimeError(f"the dict has no entry for {', '.join(inputs)}")
    return given, {slot.view: names[slot.view] for slot in missing}


def _call_names(recorder: Recorder) -> dict[GraphTensor, str]:
    """What to call each tensor that has a buffer."""
    slots = recorder.signature.slots
    return {x.view: printable(recorder.label(x.view) or x.name or x.label) for x in slots}
