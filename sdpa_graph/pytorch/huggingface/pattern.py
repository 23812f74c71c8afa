"""Which keys each query sees, held as arguments of `attention` and not as a matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sdpa_graph.backends.torch_private import was_written

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Band(NamedTuple):
    """How many keys a query sees on each side of its own. None is all of them."""

    left: int | None = None
    right: int | None = None


class Packing(NamedTuple):
    """Where sequences start, when the rows of the batch are laid end to end."""

    cu_seqlens: Tensor
    cu_seqlens_kv: Tensor
    max_seqlen: int | None
    max_seqlen_kv: int | None


@dataclass(frozen=True, eq=False)
class Pattern:
    """A query sees the keys that every part allows."""

    band: Band | None = None
    alignment: str = "bottom_right"
    # (batch,): how much of a static cache is filled.
    seqlens_kv: Tensor | None = None
    # Boolean or additive. For padding it is (batch, 1, 1, keys).
    mask: Tensor | None = None
    rule: Rule | None = None
    packing: Packing | None = None
    # (batch, queries): which see no key. None where that is known of none.
    blind_rows: Tensor | None = None

    def restricted_by(self, rule: Rule) -> "Pattern":
        earlier = self.rule
        if earlier is None:
            return replace(self, rule=rule)
        return replace(self, rule=lambda b, h, i, j: earlier(b, h, i, j) & rule(b, h, i, j))

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of `attention`."""
        arguments: dict[str, Any] = {
            "attn_mask": self.mask,
            "mask_mod": self.rule,
            "seqlens_kv": self.seqlens_kv,
        }
        if self.band is not None:
            arguments.update(window=(self.band.left, self.band.right), alignment=self.alignment)
        if self.packing is not None:
            arguments.update(zip(Packing._fields, self.packing, strict=True))
        return arguments


class LazyMask:
    """Carries a pattern through a model, in the place of its (batch, 1, queries, keys) mask.

    A few models slice their mask or add to it. For those it turns into eager attention's additive
    mask, which every model can work with. It is not a subclass of Tensor, because torch.compile
    can build a plain object, and take one as an input, without breaking its graph.
    """

    ndim = 4

    def __init__(
        self,
        pattern: Pattern,
        sizes: tuple[int, int, int, int],
        dtype: torch.dtype,
        device: torch.device,
        build_dense: Callable[[], Tensor],
    ) -> None:
        self._pattern = pattern
        self.shape = sizes
        self.dtype = dtype
        self.device = device
        self._build_dense = build_dense
        self._dense: Tensor | None = None
        self._checkers: dict[tuple[int, int], object] = {}

    def is_checker(self, layer: object, rows: tuple[int, int]) -> bool:
        """Of the layers that share this mask and their rows, the first checks the text's lengths.

        It does so each time, since a checkpoint must recompute the very ops of its forward.
        """
        return torch.compiler.is_compiling() or self._checkers.setdefault(rows, layer) is layer

    def pattern(self) -> Pattern:
        """What a model writes to the tensor counts."""
        if self._dense is not None and (torch.compiler.is_compiling() or was_written(self._dense)):
            return Pattern(mask=self._dense)
        return self._pattern

    def dense(self, to_write: bool = False) -> Tensor:
        if self._dense is not None:
            return self._dense
        if not torch.compiler.is_compiling():
            with torch.inference_mode(False):  # whose tensors keep no record of writes
                self._dense = self._build_dense()
        elif to_write:
            self._dense = self._build_dense()
        else:
            return self._build_dense()  # a checkpointed layer may not change what lies outside it
        return self._dense

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.shape[0]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.dense(to_write=True)[index] = _made_dense(value)

    def to(self, *args: Any, **kwargs: Any) -> "LazyMask | Tensor":
        """Stays lazy where nothing changes: Accelerate calls this before every layer."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if target.dtype == self.dtype and target.device == self.device:
            return self
        return self.dense().to(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a mask has no attribute {name!r}")
        return getattr(self.dense(to_write=name.endswith("_")), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is checkpoint or function is torch.ops.higher_order.tag_activation_checkpoint:
            # Only torch.compile asks about this one. The layer inside is to get the mask as it is.
            layer, *inputs = args
            return checkpoint(lambda **keywords: layer(*inputs, **keywords), **(kwargs or {}))
        keywords = {name: _made_dense(value) for name, value in (kwargs or {}).items()}
        return function(*_made_dense(args), **keywords)


def _made_dense(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_made_dense(item) for item in value])
    return value.dense() if isinstance(value, LazyMask) else value


def _on_dense(name: str) -> Callable[..., Any]:
    def operator(mask: LazyMask, *operands: Any) -> Any:
        return getattr(mask.dense(), name)(*_made_dense(operands))

    return operator


# Python looks operators up on the class, so __getattr__ never hears of them.
for _name in (
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "neg", "abs", "pow"),
    *("eq", "ne", "lt", "le", "gt", "ge", "getitem"),
):
    setattr(LazyMask, f"__{_name}__", _on_dense(f"__{_name}__"))
