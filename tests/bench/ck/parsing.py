"""What a line of CK's flags asks for."""

from sdpa_graph.bench.ck.flags import read_flags
from sdpa_graph.bench.ck.problem import problems_of


def request_of(flags, **options):
    return problems_of(read_flags(flags.split()), **options)


def problem_of(flags, **options):
    (problem,), _ = request_of(flags, **options)
    return problem
