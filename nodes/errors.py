"""What validation finds, and the exceptions that carry it."""

from dataclasses import dataclass
from enum import StrEnum, auto

from sdpa_graph.escaping import printable


class Code(StrEnum):
    """The kind of a problem. Messages may be reworded, so programs look at this."""

    TARGET = auto()
    WIRING = auto()
    NO_OUTPUT = auto()
    CALLBACK = auto()
    EXPANDED_STEP = auto()
    NOT_IN_CUDNN = auto()

    DIM = auto()
    STRIDE = auto()
    ALIGNMENT = auto()
    DATA_TYPE = auto()
    COMPUTE_TYPE = auto()
    PASS_BY_VALUE = auto()
    DUPLICATE_UID = auto()
    SHAPE_MISMATCH = auto()

    OPTION_VALUE = auto()
    OPTION_MISSING = auto()
    OPTION_CONFLICT = auto()
    OPTION_UNUSED = auto()

    HEAD_SIZE = auto()
    HEAD_GROUPS = auto()
    MASK = auto()
    BOUND = auto()
    BOOLEAN_BIAS = auto()
    DROPOUT = auto()
    RNG_DUMP_UNUSED = auto()
    PAGES = auto()
    MAX_KEYS_UNUSED = auto()
    RAGGED = auto()
    RAGGED_LENGTHS = auto()
    MAX_TOTAL_UNUSED = auto()


@dataclass(frozen=True)
class Problem:
    """One thing wrong with a graph.

    An invalid graph has no meaning. An unsupported one has, but cannot be run on the target.
    """

    subject: str
    message: str
    fix: str
    source: str
    unsupported: bool
    code: Code

    def __str__(self) -> str:
        verdict = "unsupported" if self.unsupported else "invalid"
        lines = [f"{self.subject} ({verdict}): {self.message}", f"  fix: {self.fix}"]
        if self.source:
            lines.append(f"  at {self.source}")
        return "\n".join(map(printable, lines))


@dataclass(eq=False)
class Subject:
    """What a problem can be found in, and the line of the user's program that made it."""

    label: str
    source: str = ""

    def invalid(self, code: Code, message: str, fix: str) -> Problem:
        return Problem(self.label, message, fix, self.source, False, code)

    def unsupported(self, code: Code, message: str, fix: str) -> Problem:
        return Problem(self.label, message, fix, self.source, True, code)


class InvalidGraphError(ValueError):
    """The graph contradicts itself or leaves something out."""

    problems: tuple[Problem, ...] = ()


class cudnnGraphNotSupportedError(Exception):
    """The graph, or an argument, has a meaning that this version or target cannot run."""

    problems: tuple[Problem, ...] = ()


class GraphFormatError(ValueError):
    """The text is not a saved graph."""


class LossyDumpWarning(UserWarning):
    """A dump of cuDNN frontend's has lost something, and the reader has filled the gap."""


@dataclass(frozen=True)
class Report:
    """Every problem of a graph on one target."""

    target: str
    problems: tuple[Problem, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return f"valid for {self.target}"
        count = len(self.problems)
        heading = f"{count} problem{'s' * (count > 1)} for {self.target}:"
        return "\n".join([heading, *map(str, self.problems)])

    def raise_problems(self) -> None:
        if self.ok:
            return
        only_unsupported = all(problem.unsupported for problem in self.problems)
        error = (cudnnGraphNotSupportedError if only_unsupported else InvalidGraphError)(str(self))
        error.problems = self.problems
        raise error
