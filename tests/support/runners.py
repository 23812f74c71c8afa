"""The ways in which a test can run a graph."""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch

import sdpa_graph
from sdpa_graph.backends import devices
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.passes.pipeline import make_plan
from sdpa_graph.passes.schedule.hopper import forward as hopper_forward
from tests.support.hopper_model import ModelledExecutable


@dataclass(frozen=True)
class Runner:
    name: str
    backend: str
    device: str
    plan_name: str | None  # None takes whichever family the graph gets

    def build(self, graph):
        """Fails unless the plan that was built is this runner's, so no fallback can pass for it."""
        if self.plan_name == "hopper" and torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs a Hopper GPU")
        modes = sdpa_graph.heur_mode
        with warnings.catch_warnings(), self._routing():
            warnings.filterwarnings("error", message="(?s).*portable")
            graph.build([modes.FALLBACK if self.name == "portable" else modes.A])
        assert self.plan_name in (None, graph.get_plan_name_at_index(0))

    def _routing(self):
        """The Hopper kernels also take few queries here, so that the smallest cases test them."""
        if self.plan_name != "hopper":
            return nullcontext()
        return patch.object(hopper_forward, "has_few_queries", return_value=False)

    @property
    def marks(self):
        return [pytest.mark.gpu] if self.device == "cuda" else []


class ModelledRunner(Runner):
    """Builds the Hopper plan for a model of the hardware, on the CPU."""

    def build(self, graph):
        graph.create_execution_plans()
        (plan,) = compilation_of(graph).plans
        with self._routing():
            plan.kernels = make_plan(plan._program, plan._target)
        assert self.plan_name in (None, plan.kernels.family)
        plan.executables[devices.CPU] = ModelledExecutable(plan.kernels)
        graph.build_plans()


REFERENCE = Runner("reference", "reference", "cpu", "reference")
INTERPRETER = Runner("interpreter", "interpreter", "cpu", "portable")
PORTABLE = Runner("portable", "triton", "cuda", "portable")
HOPPER = Runner("hopper", "triton", "cuda", "hopper")
MODELLED = ModelledRunner("modelled", "interpreter", "cpu", "hopper")
FASTEST = Runner("fastest", "triton", "cuda", None)
FASTEST_MODELLED = ModelledRunner("fastest_modelled", "interpreter", "cpu", None)

CPU = (REFERENCE, INTERPRETER)
GPU = (PORTABLE, HOPPER)
ALL = (*CPU, *GPU)
NOT_HOPPER = (*CPU, PORTABLE)


def on(*runners):
    """Runs a test once for each of `runners`, which it takes as `runner`."""
    params = [pytest.param(runner, id=runner.name, marks=runner.marks) for runner in runners]
    return pytest.mark.parametrize("runner", params)


def cases_on(*groups, slow=()):
    """Gives a test `runner` and `case`, from groups of (runners, cases).

    The cases in `slow` are marked so wherever their kernels are interpreted.
    """

    def marks(runner, case):
        is_slow = runner.backend == "interpreter" and case in slow
        return [pytest.mark.slow] if is_slow else runner.marks

    params = [
        pytest.param(runner, case, id=f"{runner.name}-{case}", marks=marks(runner, case))
        for runners, cases in groups
        for case in cases
        for runner in runners
    ]
    return pytest.mark.parametrize(("runner", "case"), params)
