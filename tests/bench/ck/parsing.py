"""What a line of CK's flags asks for."""

from sdpa_graph.bench.ck.flags import read_flags
from sdpa_graph.bench.ck.request import make_request


def request_of(flags, **options):
    return make_request(read_flags(flags.split()), **options)


def problem_of(flags, **options):
    (problem,) = request_of(flags, **options).problems
    return problem
