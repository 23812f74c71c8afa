"""Takes a softmax's e4m3 weights from their exponents' bits, if their sum only normalises.

Such weights err about as much as rounded ones do, and need no exponential. But the row's sum is
then that of the weights as they are rounded, which will not do for a log-sum-exp.
"""

from dataclasses import replace

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.elements import Store, Update
from sdpa_graph.nodes.regions import ForwardRegion, Softmax
from sdpa_graph.nodes.values import walk

# Shorter rows have little time to gain, and too few weights for their errors to cancel in an amax.
_FEW_KEYS = 512


def with_coarse_weights(region: ForwardRegion) -> ForwardRegion:
    softmax, accumulation = region.softmax, region.accumulation
    if softmax is None or softmax.is_coarse or accumulation.weight is not softmax.e:
        return region
    # With parts of a given size, one part must have the bits that it has among several.
    if accumulation.weight_type is not DataType.FP8_E4M3 or accumulation.summation.part_size:
        return region
    if not all(_hides_total(write, region, softmax) for write in accumulation.stores):
        return region
    if region.domain.j.size <= _FEW_KEYS:
        return region
    return replace(region, softmax=replace(softmax, is_coarse=True, has_whole_peaks=False))


def _hides_total(write: Store, region: ForwardRegion, softmax: Softmax) -> bool:
    """Whether it has the weights' sum only beside their product's, or in an amax of them."""
    read = set(walk([write]))
    has_result = region.accumulation.result in read
    return has_result == (softmax.total in read) or (write.update is Update.AMAX and not has_result)
