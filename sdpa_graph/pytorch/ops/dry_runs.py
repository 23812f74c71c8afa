"""Keeps the ops of a recorded frame on meta tensors, all of which Inductor would drop.

This imports Dynamo, so it is imported only while Dynamo traces.
"""

from typing import Any

import torch

from sdpa_graph.backends.torch_private import compile_frame_with_aot_eager, comptime


def keep_ops() -> None:
    """The frame is guarded by what its caller looked at, so other calls get their own back end."""
    comptime(_leave_inductor_out)


def _leave_inductor_out(context: Any) -> None:
    if not torch.compiler.is_exporting():  # in traced code, torch 2.11 would always say so
        compile_frame_with_aot_eager(context)
