"""The GPU architectures that a graph can be validated and compiled for."""

from dataclasses import dataclass

KIB = 1024

# The widest head that a region takes. Past a tile's width, each further part recomputes the scores.
MAX_FEATURES = 576


@dataclass(frozen=True)
class Target:
    name: str
    shared_memory: int  # bytes that one program may use
    processors: int  # of a typical card; replaced by the real count where one is present
    has_fp8: bool  # without it, FP8 is converted in software, and cannot be multiplied
    # Its matrix units read FP8 with another exponent bias, so Triton converts in software.
    emulates_fp8: bool = False
    # How much of the shared memory tiles may take. Triton keeps some for changes of layout.
    tile_fraction: float = 0.8
    # Whether idle processors take a share of the keys, which costs workspace.
    splits_keys: bool = True

    @property
    def is_nvidia(self) -> bool:
        return self.name.startswith("sm_")

    @property
    def most_warps(self) -> int:
        """In a program of 1,024 threads."""
        return 32 if self.is_nvidia else 16

    @property
    def has_wgmma(self) -> bool:
        return self.name == "sm_90"

    @property
    def fp32_precision(self) -> str:
        """Three TF32 products are as good as fp32, and far quicker to compile and to run."""
        return "tf32x3" if self.is_nvidia else "ieee"

    @property
    def overlaps_launches(self) -> bool:
        """Whether it has programmatic dependent launch, which starts a kernel ahead of its turn."""
        return self.is_nvidia and int(self.name.removeprefix("sm_")) >= 90


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 163 * KIB, 108, has_fp8=False),
        Target("sm_86", 99 * KIB, 84, has_fp8=False),
        Target("sm_89", 99 * KIB, 128, has_fp8=True),
        Target("sm_90", 227 * KIB, 132, has_fp8=True),
        Target("sm_100", 227 * KIB, 148, has_fp8=True),
        Target("sm_120", 99 * KIB, 170, has_fp8=True),
        Target("gfx942", 64 * KIB, 304, has_fp8=True, emulates_fp8=True),
        Target("gfx950", 160 * KIB, 256, has_fp8=True),
    )
}
