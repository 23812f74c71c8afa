"""How close a result must be to the oracle's."""

import torch

# What fp32 sums may leave where plain attention happens to be exact, as with a single key.
CANCELLATION_NOISE = 1e-4
# Tensor cores sum FP8 products in fewer bits than fp32 has.
FP8_SUM_NOISE = 2e-3
AMAX_TOLERANCE = 0.01


def largest_error(got, want):
    return (got - want).abs().max().item()


def total_error(got, want):
    return (got - want).norm().item()


def assert_within_twice_plain(name, got, exact, plain):
    assert got.isfinite().all(), f"{name} is not finite"
    budget = max(2 * largest_error(plain, exact), CANCELLATION_NOISE)
    assert largest_error(got, exact) <= budget, name


def assert_as_good_as_emulated(name, got, exact, emulations):
    """The total error finds a wrong factor or a coarser rounding, and the largest a wrong row."""
    assert got.isfinite().all(), f"{name} is not finite"
    for error, allowance in ((total_error, 1.1), (largest_error, 2.0)):
        budget = allowance * max(error(emulated, exact) for emulated in emulations)
        assert error(got, exact) <= max(budget, CANCELLATION_NOISE), f"{name}: {error.__name__}"


def assert_amax(name, got, emulations):
    wanted = [emulated.item() for emulated in emulations]
    assert any(abs(got.item() - want) <= AMAX_TOLERANCE * want for want in wanted), (
        name,
        got.item(),
        wanted,
    )


def assert_stats(got, exact, *, is_fp8=False):
    tolerance = FP8_SUM_NOISE if is_fp8 else 2e-5
    torch.testing.assert_close(got, exact, rtol=tolerance, atol=tolerance)
