"""A spec takes its own members by keyword, and never changes."""

from dataclasses import FrozenInstanceError, replace

import pytest

from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.specs.feeds import SharedBlocks

BLOCKS = SharedBlocks(swizzle_bytes=128, shape=(2, 64), dtype=FLOAT)


def test_members_keep_the_order_of_their_fields():
    assert repr(replace(BLOCKS, shape=(3, 64))) == (
        "SharedBlocks(dtype=data_type.FLOAT, shape=(3, 64), swizzle_bytes=128)"
    )


def test_a_misspelt_member_is_refused():
    with pytest.raises(TypeError, match="SharedBlocks has no swizle_bytes"):
        replace(BLOCKS, swizle_bytes=64)


def test_a_missing_member_is_refused():
    with pytest.raises(TypeError, match="SharedBlocks needs dtype, swizzle_bytes"):
        SharedBlocks(shape=(2, 64))


def test_a_member_cannot_be_assigned():
    with pytest.raises(FrozenInstanceError, match=r"SharedBlocks\.shape"):
        BLOCKS.shape = (3, 64)
