"""Small graphs for the tests of the front end, the saved form and validation."""

import inspect

import sdpa_graph as sg
from sdpa_graph import data_type

DIM = (2, 4, 16, 64)
METHODS = ("sdpa", "sdpa_backward", "sdpa_fp8", "sdpa_fp8_backward")


def new_graph(io=data_type.FLOAT, **options):
    options.setdefault("backend", "reference")
    return sg.pygraph("test", io, data_type.FLOAT, data_type.FLOAT, **options)


def required_ports(method):
    parameters = list(inspect.signature(getattr(sg.pygraph, method)).parameters.values())[1:]
    return [p.name for p in parameters if p.default is p.empty]


def attention_inputs(method="sdpa", dim=DIM, **graph_options):
    """A graph, and the arguments without which `method` cannot be called. No tensor has a name."""
    graph = new_graph(
        data_type.FP8_E4M3 if "fp8" in method else data_type.BFLOAT16, **graph_options
    )
    arguments = {} if "backward" in method else {"generate_stats": True}
    for port in required_ports(method):
        if "scale" in port:
            arguments[port] = graph.tensor((1, 1, 1, 1), data_type=data_type.FLOAT)
        elif port == "stats":
            arguments[port] = graph.tensor((*dim[:3], 1), data_type=data_type.FLOAT)
        else:
            arguments[port] = graph.tensor(dim)
    return graph, arguments


def attention(method="sdpa", dim=DIM, options=None, **graph_options):
    """A valid graph of one attention node, and its tensors by port."""
    graph, arguments = attention_inputs(method, dim, **graph_options)
    results = getattr(graph, method)(**arguments | (options or {}))
    tensors = {port: arguments[port] for port in required_ports(method)}
    for result in results:
        tensors[result.get_name().partition("::")[2]] = result.set_output(True)
    return graph, tensors


def doubling(dim=(4, 8), **graph_options):
    """y = 2x, with uids 0 and 7."""
    graph = new_graph(**graph_options)
    x = graph.tensor(dim, name="x", uid=0)
    return graph, x, (x * 2.0).set_output(True).set_name("y").set_uid(7)
