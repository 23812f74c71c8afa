"""Specs, and the hooks in them. The scheduler fills a spec in, and a skeleton reads it as `K`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields, replace
from enum import Enum, auto
from functools import cache
from typing import (
    Any,
    ClassVar,
    Generic,
    Self,
    TypeAlias,
    TypeVar,
    TypeVarTuple,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

from sdpa_graph.nodes.elements import Axis
from sdpa_graph.nodes.values import Value

PORTABLE = "portable"

Results: TypeAlias = "Value | tuple[Results, ...]"
Signature: TypeAlias = tuple[str, ...]
Parameters = TypeVarTuple("Parameters")
Member = TypeVar("Member")


def flatten(results: Results) -> Iterator[Value]:
    if isinstance(results, Value):
        yield results
    else:
        for result in results:
            yield from flatten(result)


def map_results(transform: Callable[[Value], Value], results: Results) -> Results:
    if isinstance(results, Value):
        return transform(results)
    return tuple(map_results(transform, result) for result in results)


@dataclass(frozen=True, eq=False)
class Hook(Generic[*Parameters]):
    """A straight-line function that is generated for a skeleton. Its field names its parameters.

    One that takes `Edge` returns `interior` on tiles that need no mask. Along the axes `inside`
    it needs no guard, so its accesses can be whole vectors: in the interior, if it has one.
    """

    results: Results = ()
    stores: Sequence[Value] = ()
    interior: "Results | None" = None
    inside: Sequence[Axis] = ()

    @property
    def roots(self) -> list[Value]:
        interior = () if self.interior is None else self.interior
        return [*self.stores, *flatten((self.results, interior))]

    def __call__(self, args: Any, *parameters: *Parameters) -> Any:
        """What a skeleton calls, as mypy sees it."""
        raise TypeError("only the function that is emitted for a hook can be called")


AnyHook: TypeAlias = Hook[*tuple[Any, ...]]
# Stands for the hook that gathers what the others read as `Uniforms`, until they are prepared.
UNIFORMS: AnyHook = Hook()


@dataclass_transform(
    eq_default=False, kw_only_default=True, frozen_default=True, field_specifiers=(field,)
)
class Spec:
    """A frozen record of settings, hooks and other specs. Settings are compiled in."""

    def __init_subclass__(cls) -> None:
        # Generating each class's methods would slow a build from the kernel store by a tenth.
        dataclass(init=False, repr=False, eq=False, kw_only=True)(cls)

    def __init__(self, **members: object) -> None:
        defaults = {x.name: x.default for x in fields(self) if x.init}  # type: ignore[arg-type]
        if unknown := members.keys() - defaults.keys():
            raise TypeError(f"{type(self).__name__} has no {', '.join(sorted(unknown))}")
        vars(self).update(defaults | members)
        if missing := [name for name, member in vars(self).items() if member is MISSING]:
            raise TypeError(f"{type(self).__name__} needs {', '.join(missing)}")
        self.__post_init__()

    def __post_init__(self) -> None:
        """Sets the members that follow from the others."""

    def __setattr__(self, name: str, _value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to {type(self).__name__}.{name}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"

    @classmethod
    @cache
    def signatures(cls) -> dict[str, Signature]:
        """The names of each hook's parameters, by field."""
        return {
            name: tuple(get_args(parameter)[1] for parameter in get_args(choice))
            for name, hint in get_type_hints(cls, include_extras=True).items()
            for choice in (hint, *get_args(hint))
            if get_origin(choice) is Hook
        }

    def find(self, kind: type[Member]) -> dict[str, Member]:
        """Its members of a kind, at any depth, by their dotted names."""
        found = {}
        for name, member in vars(self).items():
            if isinstance(member, kind):
                found[name] = member
            elif isinstance(member, Spec):
                found |= {f"{name}.{path}": x for path, x in member.find(kind).items()}
        return found

    def with_each(self, kind: type[Member], transform: Callable[[Member], Member]) -> Self:
        """With its members of a kind transformed, at any depth."""
        return self._mapped(kind, lambda _owner, _name, member: transform(member))

    def with_hooks(self, transform: Callable[[AnyHook, Signature], AnyHook]) -> Self:
        return self._mapped(Hook, lambda owner, name, x: transform(x, owner.signatures()[name]))

    def _mapped(self, kind: type, transform: Callable[["Spec", str, Any], object]) -> Self:
        changes: dict[str, Any] = {}
        for name, member in vars(self).items():
            if isinstance(member, kind):
                changes[name] = transform(self, name, member)
            elif isinstance(member, Spec):
                changes[name] = member._mapped(kind, transform)  # noqa: SLF001
        return replace(self, **changes)  # type: ignore[type-var]


class Language(Enum):
    TRITON = auto()
    GLUON = auto()


@dataclass(frozen=True)
class Skeleton:
    """A hand-written kernel: `function` in `kernels/<family>/<module>.py`."""

    family: str
    module: str
    function: str
    language: Language = Language.TRITON
    # Each of its roles waits for the stage before, so that its set-up can overlap with that.
    awaits_by_itself: bool = False


class KernelSpec(Spec):
    skeleton: ClassVar[Skeleton]
