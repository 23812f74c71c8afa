"""The graph that users hold, and below it the functions by which other modules reach its parts."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Iterable, MutableMapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from sdpa_graph.backends.store import Binary
from sdpa_graph.frontend.arguments import (
    NOT_SET,
    AnyDataType,
    as_data_type,
    as_flag,
    as_int,
    as_ints,
    as_member,
    as_name,
    wrong_type,
)
from sdpa_graph.frontend.building.block_scales import BlockScaleMethods
from sdpa_graph.frontend.building.builder import Builder
from sdpa_graph.frontend.building.inputs import declaration_like, scalar_declaration
from sdpa_graph.frontend.building.operations import OperationMethods
from sdpa_graph.frontend.building.pointwise import PointwiseMethods
from sdpa_graph.frontend.building.tensor import UNSET_UID, GraphTensor, as_reordering, as_uid
from sdpa_graph.frontend.enums import BuildPlanPolicy, HeurMode
from sdpa_graph.frontend.launching.executor import Executor
from sdpa_graph.frontend.launching.handles import checked_handle
from sdpa_graph.frontend.launching.overrides import Overrides, Shapes, Uids, read_overrides
from sdpa_graph.frontend.launching.signature import Pack, as_pack
from sdpa_graph.frontend.planning.compilation import DEFAULT_MODES, Compilation
from sdpa_graph.frontend.planning.device_properties import DeviceProperties
from sdpa_graph.frontend.planning.kernel_cache import KernelCache
from sdpa_graph.frontend.planning.log import log_graph
from sdpa_graph.frontend.planning.plan_format import read_plan, write_plan
from sdpa_graph.frontend.planning.plans import ExecutionPlan
from sdpa_graph.frontend.planning.targeting import Targeting
from sdpa_graph.frontend.planning.verdicts import check
from sdpa_graph.nodes.enums import ScalarType, TensorReordering
from sdpa_graph.nodes.errors import GraphFormatError, Report
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.passes.flatten import flatten
from sdpa_graph.serialization import read_graph, write_cudnn_dump, write_graph

if TYPE_CHECKING:
    import torch


# The bases only spell out the methods that add nodes. All state is in the builder and the executor.
class PyGraph(BlockScaleMethods, PointwiseMethods, OperationMethods):
    """A graph of tensors and nodes, to validate, explain, save, compile and run.

    A tensor with no type takes `intermediate_data_type` if it is virtual, else `io_data_type`.
    `target` names an architecture, and defaults to the GPU that is present. `backend` is "triton",
    "interpreter", "reference", or "auto" for the first with a GPU and the last without.
    """

    def __init__(
        self,
        name: str = "test_graph",
        io_data_type: AnyDataType = NOT_SET,
        intermediate_data_type: AnyDataType = NOT_SET,
        compute_data_type: AnyDataType = NOT_SET,
        handle: int | None = None,
        sm_count: int | None = None,
        sm_version: int | None = None,
        kernel_cache: KernelCache | None = None,
        device_property: DeviceProperties | None = None,
        is_dynamic_shape_enabled: bool = False,
        is_override_shape_enabled: bool = False,
        *,
        target: str | None = None,
        backend: str = "auto",
    ) -> None:
        # Any graph shares kernels among its shapes and takes overrides, so both always hold.
        as_flag(is_dynamic_shape_enabled, "is_dynamic_shape_enabled")
        as_flag(is_override_shape_enabled, "is_override_shape_enabled")
        if not isinstance(kernel_cache, KernelCache | None):
            raise wrong_type("kernel_cache", "from create_kernel_cache()", kernel_cache)
        self._handle = checked_handle(handle)
        targeting = Targeting.from_arguments(target, backend, sm_count, sm_version, device_property)
        empty = Graph(
            name=as_name(name),
            io_data_type=as_data_type(io_data_type, "io_data_type"),
            intermediate_data_type=as_data_type(intermediate_data_type, "intermediate_data_type"),
            compute_data_type=as_data_type(compute_data_type, "compute_data_type"),
            tensors=(),
            nodes=(),
        )
        self._builder = Builder(empty)
        self._restart(targeting, kernel_cache.binaries if kernel_cache else None)

    def _restart(
        self,
        targeting: Targeting,
        binaries: MutableMapping[str, Binary] | None = None,
        modes: tuple[HeurMode, ...] = DEFAULT_MODES,
    ) -> None:
        compilation = Compilation(self._builder.graph, targeting, binaries, modes)
        self._executor = Executor(compilation, self._builder.views)

    def _current(self) -> Executor:
        """Any change to the declarations discards the plans."""
        old = self._executor.compilation
        if old.declared is not self._builder.graph:
            self._restart(old.targeting, old.binaries, old.modes)
        return self._executor

    def _planned(self) -> Compilation:
        """For a caller that goes on to use the plans."""
        compilation = self._executor.compilation
        if not compilation.created_plans or compilation.declared is not self._builder.graph:
            self.validate()
            log_graph(self)
        return self._executor.compilation

    def _plan_at(self, index: int) -> ExecutionPlan:
        plans = self._planned().plans
        if not 0 <= as_int(index, "index") < len(plans):
            raise IndexError(f"there is no plan {index}: the indices are 0 to {len(plans) - 1}")
        return plans[index]

    # Tensors

    def tensor(
        self,
        dim: Iterable[int],
        stride: Iterable[int] | None = None,
        data_type: AnyDataType = NOT_SET,
        is_virtual: bool = False,
        is_pass_by_value: bool = False,
        ragged_offset: GraphTensor | None = None,
        reordering_type: TensorReordering = TensorReordering.NONE,
        name: str = "",
        uid: int | None = UNSET_UID,
        ragged_offset_multiplier: int = 1,
    ) -> GraphTensor:
        """Declares an input. Strides count elements, and are row-major if left out."""
        declaration = Tensor(
            name=as_name(name),
            dim=as_ints(dim, "dim"),
            stride=() if stride is None else as_ints(stride, "stride"),
            data_type=as_data_type(data_type, "data_type"),
            uid=as_uid(uid),
            is_virtual=as_flag(is_virtual, "is_virtual"),
            is_pass_by_value=as_flag(is_pass_by_value, "is_pass_by_value"),
            ragged_offset=self._builder.offsets_position(ragged_offset),
            ragged_offset_multiplier=as_int(ragged_offset_multiplier, "ragged_offset_multiplier"),
            reordering_type=as_reordering(reordering_type),
        )
        return self._builder.add_tensor(declaration)

    def tensor_like(
        self, template: object, name: str = "", is_virtual: bool = False
    ) -> GraphTensor:
        """Declares an input like a torch tensor, a DLPack array or a tensor of any graph.

        One FLOAT, INT32 or INT64 element on the CPU is passed by value.
        """
        declaration = declaration_like(template, as_name(name), as_flag(is_virtual, "is_virtual"))
        return self._builder.add_tensor(declaration)

    def tensor_scalar(
        self, value: float, scalar_type: ScalarType = ScalarType.COMPILE_TIME_CONST, name: str = ""
    ) -> GraphTensor:
        """Embeds a number, which needs no buffer. A RUNTIME_PARAM is not compiled into kernels."""
        as_member(scalar_type, ScalarType, "scalar_type")
        return self._builder.add_tensor(scalar_declaration(value, scalar_type, as_name(name)))

    def query_tensor_attributes_of_uid(self, uid: int) -> GraphTensor:
        uid, graph = as_int(uid, "uid"), self._builder.inferred
        for view, tensor in zip(self._builder.views, graph.tensors, strict=True):
            if tensor.uid == uid:
                return view
        raise ValueError(f"graph {graph.name!r} has no tensor with uid {uid}")

    # Validating and building

    def check(self, target: str | None = None, rules: str = "native") -> Report:
        """Reports every problem on `target`, or on the graph's own. No graph makes it raise.

        With `rules="cudnn"` the verdict is cuDNN's, whatever sdpa_graph can run.
        """
        if rules not in ("native", "cudnn"):
            raise ValueError(f'rules must be "native" or "cudnn", not {rules!r}')
        if target is None:
            target = self._executor.compilation.targeting.target_name()
        return check(self._builder.graph, str(target), rules)

    def validate(self) -> None:
        """Raises InvalidGraphError, or cudnnGraphNotSupportedError if nothing is invalid."""
        self._current().compilation.validate()
        self._builder.is_validated = True

    def build_operation_graph(self) -> None:
        self.validate()

    def create_execution_plans(self, modes: Iterable[HeurMode] | None = None) -> None:
        if modes is not None:
            if not isinstance(modes, Iterable):
                raise wrong_type("modes", "a list such as [heur_mode.A]", modes)
            modes = tuple(as_member(mode, HeurMode, "each entry of modes") for mode in modes)
            if not modes:
                raise ValueError("modes is empty: pass a list such as [heur_mode.A]")
            self._current().compilation.use_modes(modes)
        self.check_support()

    def check_support(self) -> None:
        self._plan_at(0)

    def build_plans(self, policy: BuildPlanPolicy = BuildPlanPolicy.HEURISTICS_CHOICE) -> None:
        """Compiles and loads kernels, so that `execute` only has to launch them."""
        builds_all = as_member(policy, BuildPlanPolicy, "policy") is BuildPlanPolicy.ALL
        compilation = self._planned()
        for plan in compilation.plans if builds_all else [compilation.plan]:
            plan.build()

    def build(self, modes: Iterable[HeurMode] | None = None) -> None:
        """Takes every step from `validate` to `build_plans`."""
        self.create_execution_plans(modes)
        self.build_plans()

    def get_execution_plan_count(self) -> int:
        return len(self._current().compilation.created_plans)

    def get_plan_name_at_index(self, index: int) -> str:
        return self._plan_at(index).name

    def build_plan_at_index(self, index: int) -> None:
        """Builds one plan, and makes it the one that the graph runs."""
        self._plan_at(index).build()
        self._executor.compilation.selected_index = index

    def explain(self) -> str:
        """The selected plan's stages, with the nodes that each one fused and what it costs."""
        from sdpa_graph.explain import explain

        return explain(self._planned().plan.kernels)

    def to_svg(self, view: str = "nodes") -> str:
        """A picture of the selected plan: "nodes" by region, or "primitives" by stage and hook."""
        from sdpa_graph.explain.pictures import picture

        compilation = self._planned()
        plan = compilation.plan
        return picture(compilation.inferred, plan.kernels.target, plan.is_portable, view)

    def compile(self) -> list[str]:
        """Compiles the selected plan into the kernel store, with no GPU, and names its stages."""
        plan = self._planned().plan
        plan.compile()
        return [stage.name for stage in plan.kernels.stages]

    # Running

    def get_workspace_size(
        self,
        handle: int | None = None,
        override_uids: Uids = None,
        override_shapes: Shapes = None,
        override_strides: Shapes = None,
    ) -> int:
        """Bytes that the selected plan needs, for the declared shapes or for other ones."""
        index = self._current().compilation.selected_index
        overrides = override_uids, override_shapes, override_strides
        return self.get_workspace_size_plan_at_index(index, handle, *overrides)

    def get_workspace_size_plan_at_index(
        self,
        index: int,
        handle: int | None = None,
        override_uids: Uids = None,
        override_shapes: Shapes = None,
        override_strides: Shapes = None,
    ) -> int:
        checked_handle(handle)
        overrides = read_overrides(override_uids, override_shapes, override_strides)
        return self._current().workspace_bytes(self._plan_at(index), overrides)

    def execute(
        self,
        tensor_to_device_buffer: Pack,
        workspace: object = None,
        handle: int | None = None,
        override_uids: Uids = None,
        override_shapes: Shapes = None,
        override_strides: Shapes = None,
        tensor_uids: Uids = None,
    ) -> None:
        """Launches the built plan, without synchronising or allocating.

        Keys are tensors, uids or names. Values are torch tensors, DLPack arrays or addresses, of
        which only the start counts: layouts are the declared ones, or the overrides.
        """
        compilation = self._executor.compilation
        plans = compilation.created_plans if compilation.declared is self._builder.graph else ()
        if not plans or not (plan := plans[compilation.selected_index]).executables:
            raise RuntimeError(
                "the graph has no built plan: call build() first, and again after any change"
            )
        # The usual case makes neither call, which would add 3% to its cost.
        overrides: Overrides = ()
        if not (override_uids is None and override_shapes is None and override_strides is None):
            overrides = read_overrides(override_uids, override_shapes, override_strides)
        pack = tensor_to_device_buffer
        if type(pack) is not dict or tensor_uids is not None:
            pack = as_pack(pack, tensor_uids)
        handle = self._handle if handle is None else handle
        self._executor.launch(plan, overrides, plans, pack, workspace, handle)

    def execute_plan_at_index(
        self,
        tensor_to_device_buffer: Pack,
        workspace: object = None,
        index: int = 0,
        handle: int | None = None,
        override_uids: Uids = None,
        override_shapes: Shapes = None,
        override_strides: Shapes = None,
        tensor_uids: Uids = None,
    ) -> None:
        plan = self._plan_at(index)
        if not plan.executables:
            raise RuntimeError(
                f"plan {index} is not built: call build_plan_at_index({index}) first, "
                "and again after any change"
            )
        overrides = read_overrides(override_uids, override_shapes, override_strides)
        pack = as_pack(tensor_to_device_buffer, tensor_uids)
        handle = self._handle if handle is None else handle
        self._executor.launch(plan, overrides, (), pack, workspace, handle)

    def __call__(
        self, /, *, handle: int | None = None, **tensors: torch.Tensor | float
    ) -> dict[str, torch.Tensor]:
        """Runs on torch tensors given by name, and returns the outputs by name.

        Builds on first use, and allocates the workspace and the outputs that are not passed in.
        """
        plan = self._planned().plan
        return self._executor.call(plan, tensors, self._handle if handle is None else handle)

    # Saving and copying

    def __repr__(self) -> str:
        """The graph in cuDNN frontend's JSON, as there."""
        return write_cudnn_dump(self._builder.graph)

    def to_json(self, *, expanded: bool = False) -> str:
        """The declarations, which need not be valid, or the primitives of a graph that is.

        Target, back end and handle are not saved.
        """
        graph = self._builder.graph
        if as_flag(expanded, "expanded"):
            self.validate()
            # An unnamed tensor is bound by the name of its port, and the ports are about to go.
            graph = flatten(self._executor.signature.named(self._builder.inferred))
        text = write_graph(graph)
        try:
            read_graph(text)
        except GraphFormatError as error:  # a limit or a cycle, better found now than on loading
            raise GraphFormatError(f"the saved graph could not be loaded again: {error}") from None
        return text

    def serialize(
        self, *, as_bytes: bool = False, include_kernels: bool = True
    ) -> bytes | bytearray | Sequence[int]:
        """The graph and its selected plan, with the plan's kernels if it is meant for a GPU."""
        data = write_plan(self._planned(), as_flag(include_kernels, "include_kernels"))
        return data if as_flag(as_bytes, "as_bytes") else list(data)

    def deserialize(self, *arguments: Any) -> None:
        """Takes `([handle,] data)`. Bytes from `serialize` are built at once, and JSON is not.

        The bytes hold machine code, so they must come from a source that you trust.
        """
        if len(arguments) not in (1, 2):
            raise TypeError(f"deserialize takes ([handle,] data), not {len(arguments)} arguments")
        handle, data = checked_handle((None, *arguments)[-2]), arguments[-1]
        stored = None if isinstance(data, str) else read_plan(data)
        graph = stored.graph if stored else read_graph(data)
        if not self._builder.views:
            self._builder = Builder(graph)
        elif write_graph(graph) != write_graph(self._builder.graph):
            raise RuntimeError("the graph has declarations of its own: deserialize into a new one")
        self._handle = self._handle if handle is None else handle
        if stored:
            compilation = self._current().compilation
            compilation.binaries.update(stored.binaries)
            processors = compilation.targeting.processors or stored.processors
            compilation.targeting = replace(compilation.targeting, processors=processors)
            self.build([stored.mode])

    def key(self) -> int:
        """A 64-bit hash of the declarations and the target options, alike in every process."""
        text = f"{write_graph(self._builder.graph)}{self._executor.compilation.targeting}"
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])

    def __copy__(self) -> Self:
        """Two graphs that shared their declarations would run each other's stale plans."""
        return copy.deepcopy(self)

    def __getstate__(self) -> tuple[Any, ...]:
        """Plans hold locks, code and addresses, so a copy builds its own."""
        executor = self._current()
        old = executor.compilation
        built = [index for index, plan in enumerate(old.created_plans) if plan.executables]
        attributes = {name: x for name, x in vars(self).items() if x is not executor}
        settings = old.targeting, old.binaries, old.modes
        return attributes, settings, built, old.selected_index, executor.largest_workspace

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        attributes, settings, built, selected_index, largest_workspace = state
        vars(self).update(attributes)
        self._restart(*settings)
        self._executor.compilation.selected_index = selected_index
        self._executor.largest_workspace = largest_workspace
        for index in built:
            self._plan_at(index).build()


def from_json(
    text: str | bytes,
    *,
    target: str | None = None,
    backend: str = "auto",
    handle: int | None = None,
) -> PyGraph:
    """Loads what `to_json` saved, or raises GraphFormatError. It does not validate the graph."""
    targeting = Targeting.from_arguments(target, backend)
    return pygraph_of(read_graph(text), targeting, handle)


def pygraph_of(graph: Graph, targeting: Targeting, handle: int | None = None) -> PyGraph:
    pygraph = PyGraph(handle=handle)
    pygraph._builder = Builder(graph)  # noqa: SLF001
    pygraph._restart(targeting)  # noqa: SLF001
    return pygraph


def builder_of(graph: PyGraph) -> Builder:
    return graph._builder  # noqa: SLF001


def executor_of(graph: PyGraph) -> Executor:
    """It stands for the declarations as they are now, as does `compilation_of`."""
    return graph._current()  # noqa: SLF001


def compilation_of(graph: PyGraph) -> Compilation:
    return executor_of(graph).compilation
