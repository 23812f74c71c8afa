"""A graph under test, with poisoned memory for its tensors and its workspace."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

import sdpa_graph
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.nodes.targets import TARGETS
from sdpa_graph.passes.pipeline import lower, make_plan
from tests.support.memory import DENSE, Guarded, GuardedRagged
from tests.support.runners import REFERENCE


@dataclass(frozen=True)
class _Port:
    tensor: object
    dim: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_aligned: bool
    sequences: object
    on_host: bool

    def memory(self, device):
        layout = self.dim, self.strides, self.dtype, "cpu" if self.on_host else device
        if self.sequences:
            return GuardedRagged(*layout, self.is_aligned, self.sequences)
        return Guarded(*layout, self.is_aligned)


class Rig:
    """Declare inputs and outputs by name, add nodes to `graph`, then `run` or look at `plan`."""

    def __init__(self, runner=REFERENCE, sm_count=None, **options):
        self.runner = runner
        self._sm_count = sm_count
        self.graph = sdpa_graph.pygraph(
            intermediate_data_type=sdpa_graph.data_type.FLOAT,
            compute_data_type=sdpa_graph.data_type.FLOAT,
            backend=runner.backend,
            sm_count=sm_count,
            **options,
        )
        self._inputs = {}
        self._outputs = {}
        self._offsets = {}

    def input(
        self,
        name,
        dim=(1, 1, 1, 1),
        dtype=torch.float32,
        layout=DENSE,
        sequences=None,
        on_host=False,
    ):
        """Declares an input, or returns the one that has this name already."""
        if name not in self._inputs:
            tensor = self.graph.tensor(dim, layout.strides(dim), dtype, name=name)
            tensor.set_is_pass_by_value(on_host)
            self._inputs[name] = self._port(tensor, dim, dtype, layout, sequences, on_host)
        return self._inputs[name].tensor

    def output(
        self, name, tensor, dim=(1, 1, 1, 1), dtype=torch.float32, layout=DENSE, sequences=None
    ):
        tensor.set_output(True).set_name(name).set_data_type(dtype)
        tensor.set_dim(dim).set_stride(layout.strides(dim))
        self._outputs[name] = self._port(tensor, dim, dtype, layout, sequences)
        return tensor

    def tensor(self, name):
        return (self._inputs | self._outputs)[name].tensor

    def redeclare(self, name, buffer_dim, strides, offsets):
        """Makes a tensor ragged, in a dense buffer whose layout the test sees for itself."""
        ports = self._inputs if name in self._inputs else self._outputs
        ports[name].tensor.set_stride(strides).set_ragged_offset(offsets)
        ports[name] = replace(ports[name], dim=buffer_dim, strides=(1,), sequences=None)

    def _port(self, tensor, dim, dtype, layout, sequences, on_host=False):
        strides = layout.strides(dim)
        if not layout.is_aligned:
            tensor.set_alignment(dtype.itemsize)
        if sequences:
            name = f"{tensor.get_name()}_offsets"
            self._offsets[name] = torch.tensor(sequences.offsets(dim, strides)).view(-1, 1, 1, 1)
            index_type = torch.int64 if sequences.is_reversed else torch.int32
            tensor.set_ragged_offset(self.input(name, (dim[0] + 1, 1, 1, 1), index_type))
        return _Port(tensor, tuple(dim), strides, dtype, layout.is_aligned, sequences, on_host)

    def plan_for(self, target="sm_90", *, portable=False):
        """Needs no GPU, and compiles nothing."""
        self.graph.check(target).raise_problems()
        processors = self._sm_count or TARGETS[target].processors
        card = replace(TARGETS[target], processors=processors)
        return make_plan(lower(compilation_of(self.graph).declared), card, portable=portable)

    @cached_property
    def plan(self):
        return self.plan_for()

    @property
    def stage_names(self):
        return [stage.name for stage in self.plan.stages]

    @cached_property
    def _memory(self):
        ports = self._inputs | self._outputs
        return {name: port.memory(self.runner.device) for name, port in ports.items()}

    @cached_property
    def _workspace(self):
        self.runner.build(self.graph)
        return Guarded((self.graph.get_workspace_size(),), (1,), torch.uint8, self.runner.device)

    def load(self, values, *, poison=True):
        """Builds the graph, fills the inputs from `values`, and poisons everything else."""
        if poison:
            for memory in (self._workspace, *self._memory.values()):
                memory.poison()
        for name in self._inputs:
            self._memory[name].fill((self._offsets | values)[name])

    @property
    def names(self):
        return list(self._memory)

    def buffer(self, name):
        return self._memory[name].tensor

    def launch(self, handle=None):
        ports = self._inputs | self._outputs
        pack = {port.tensor: self.buffer(name) for name, port in ports.items()}
        self.graph.execute(pack, self._workspace.tensor, handle=handle)

    def results(self):
        """The outputs in float64, once it is clear that nothing around them was written."""
        for name, memory in (self._memory | {"the workspace": self._workspace}).items():
            assert memory.is_intact(), f"memory outside {name} was written"
        return {name: self._memory[name].read() for name in self._outputs}

    def run(self, values):
        self.load(values)
        self.launch()
        return self.results()
