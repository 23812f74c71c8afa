"""What each pass may produce. Every graph that a test plans is held to this, pass by pass.

A verifier takes a pass's result and then its arguments, and yields what is wrong. It compares
no traced size, since that would add a guard to the plan.
"""

from functools import wraps

from sdpa_graph.frontend import pygraph
from sdpa_graph.passes import pipeline
from tests.passes.verifiers.graphs import after_expand, after_flatten, after_infer
from tests.passes.verifiers.plans import after_schedule
from tests.passes.verifiers.regions import after_fuse

# Each pass, by the module that calls it and its name there. `expand` also differentiates.
VERIFIERS = {
    (pipeline, "infer"): after_infer,
    (pipeline, "expand"): after_expand,
    (pygraph, "flatten"): after_flatten,
    (pipeline, "fuse"): after_fuse,
    (pipeline, "schedule"): after_schedule,
}


class BrokenPassError(AssertionError):
    pass


def verified(run_pass, verifier):
    @wraps(run_pass)
    def checked(*arguments):
        result = run_pass(*arguments)
        if faults := dict.fromkeys(verifier(result, *arguments)):
            raise BrokenPassError(f"after {run_pass.__name__}: {'; '.join(faults)}")
        return result

    return checked


def verify_every_pass():
    for (module, name), verifier in VERIFIERS.items():
        setattr(module, name, verified(getattr(module, name), verifier))
