"""What validation finds, and the exceptions that carry it."""

from dataclasses import dataclass

from sdpa_graph.escaping import printable


@dataclass(frozen=True)
class Problem:
    """One thing wrong with a graph.

    An invalid graph has no meaning. An unsupported one has, but cannot be run on the target.
    """

    subject: str
    message: str
    fix: str
    source: str = ""
    unsupported: bool = False

    def __str__(self) -> str:
        verdict = "unsupported" if self.unsupported else "invalid"
        lines = [f"{self.subject} ({verdict}): {self.message}", f"  fix: {self.fix}"]
        if self.source:
            lines.append(f"  at {self.source}")
        return "\n".join(map(printable, lines))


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
