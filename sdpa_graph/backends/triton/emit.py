"""Writes a stage's spec as a module: a constant for each setting, and a function for each hook."""

from dataclasses import dataclass

from sdpa_graph.backends.triton.arguments import Argument, ArgumentTable
from sdpa_graph.backends.triton.hook_body import Body, indented, type_name
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.specs.feeds import TensorMap
from sdpa_graph.nodes.specs.spec import AnyHook, Hook, Language, Signature, Spec

_HEADER = """\
import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels{package} import lib, philox
"""


@dataclass(frozen=True)
class HookSource:
    text: str
    arguments: tuple[Argument, ...]


def emit(stage: Stage) -> HookSource:
    return _Module(stage).source()


class _Module:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._is_gluon = stage.skeleton.language is Language.GLUON
        self._table = ArgumentTable(stage.holds_fp8_as_bytes)
        self._callees: list[str] = []
        self._maps = 0

    def source(self) -> HookSource:
        members = "\n".join(self._members(self._stage.spec))
        header = _HEADER.format(package=".gluon" * self._is_gluon)
        return HookSource("\n".join([header, *self._callees, members, ""]), self._table.arguments())

    def _members(self, spec: Spec) -> list[str]:
        """The settings come first. A spec within another becomes a class."""
        settings, definitions = [], []
        for name, member in vars(spec).items():
            if isinstance(member, Spec):
                definitions += ["", f"class {name}:", *indented(self._members(member))]
            elif isinstance(member, Hook):
                definitions += ["", *self._function(name, member, spec.signatures()[name])]
            else:
                settings.append(f"{name} = tl.constexpr({self._setting(member)})")
        return settings + definitions

    def _setting(self, value: object) -> str:
        match value:
            case DataType():
                return type_name(value)
            case TensorMap():
                self._maps += 1
                return repr(self._maps - 1)
            case tuple():
                return repr(list(value))
        return repr(value)

    def _function(self, name: str, hook: AnyHook, signature: Signature) -> list[str]:
        body = self._body()
        if self._stage.loads_first:
            body.load_ahead(hook.stores)
        lines = body.lines(hook.stores, hook.results)
        if hook.interior is not None:
            interior = self._body().lines((), hook.interior)
            lines = ["if EDGE:", *indented(lines), "else:", *indented(interior)]
        parameters = (f"{x}: tl.constexpr" if x.isupper() else x for x in ("args", *signature))
        return ["@triton.jit", f"def {name}({', '.join(parameters)}):", *indented(lines)]

    def _body(self) -> Body:
        """Only Gluon fixes which rows a warp holds, and only Triton can map a scalar function."""
        if self._is_gluon:
            return Body(self._table, None, amax_bands=self._stage.warps)
        return Body(self._table, self._callees, has_ptx=self._stage.has_ptx)
