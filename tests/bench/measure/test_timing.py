from sdpa_graph.bench.measure.stages import added_times, medians_by_stage
from sdpa_graph.bench.measure.timing import interleaved_medians


def test_entrants_are_read_in_alternating_order():
    order = []

    def stopwatch(name, readings):
        def read():
            order.append(name)
            return readings.pop()

        return read

    stopwatches = {"a": stopwatch("a", [1, 90, 2]), "b": stopwatch("b", [5, 4, 3])}
    assert interleaved_medians(stopwatches, rounds=3) == {"a": 2, "b": 4}
    assert "".join(order) == "abbaba"


def test_each_of_three_entrants_takes_each_place_equally_often():
    order = []
    interleaved_medians({name: lambda name=name: order.append(name) or 1.0 for name in "abc"}, 6)
    assert [sorted(order[place::3]) for place in range(3)] == [list("aabbcc")] * 3


def test_stages_that_share_a_kernel_are_told_apart_by_order():
    kernels = [("map", 1.0), ("map", 10.0), ("map", 3.0), ("map", 30.0)]
    assert medians_by_stage(kernels, ["clear", "convert"], 2) == {"clear": 2.0, "convert": 20.0}


def test_an_incomplete_trace_is_not_pinned_on_the_wrong_stages():
    kernels = [("forward", 10.0), ("map", 1.0), ("forward", 30.0)]
    assert medians_by_stage(kernels, ["clear", "fwd"], 2) == {"forward": 20.0, "map": 0.5}


def test_stages_of_one_name_are_summed():
    kernels = [("reduce", 1.0), ("reduce", 2.0)]
    assert medians_by_stage(kernels, ["bwd_reduce_dkv"] * 2, 1) == {"bwd_reduce_dkv": 3.0}


def test_a_stage_is_not_charged_for_waiting_on_the_one_before():
    spans = [(2.0, 110.0, "combine"), (0.0, 100.0, "fwd"), (115.0, 116.0, "clear")]
    assert added_times(spans) == [("fwd", 100.0), ("combine", 10.0), ("clear", 1.0)]
