"""Robust least squares for a few positive parameters, each held near a prior value."""

from collections.abc import Callable

import numpy as np

from kvreplay.arrays import Floats

# An error beyond about this counts in proportion, not squared, so odd rows do not steer a fit.
TYPICAL_ERROR = 0.1
_LONGEST_STEP = 1.0
_STALLED = 0.999  # of the loss, left after a round

Residuals = Callable[[Floats], Floats]


def loss(errors: Floats, weights: Floats, moved: Floats, stiffness: Floats) -> float:
    soft = 2 * TYPICAL_ERROR * (np.hypot(TYPICAL_ERROR, errors) - TYPICAL_ERROR)
    return float(weights @ soft + stiffness @ moved**2)


def slopes(residuals: Residuals, at: Floats, errors: Floats, step: float) -> Floats:
    """How each error changes with each parameter."""
    nudges = np.eye(len(at)) * step
    return np.stack([(residuals(at + nudge) - errors) / step for nudge in nudges], axis=1)


def _soft_trust(errors: Floats) -> Floats:
    """The weights under which squared errors have the slope of `loss`."""
    return TYPICAL_ERROR / np.hypot(TYPICAL_ERROR, errors)


def linear_step(
    errors: Floats,
    jacobian: Floats,
    weights: Floats,
    moved: Floats,
    stiffness: Floats,
    trust_of: Callable[[Floats], Floats] = _soft_trust,
) -> Floats:
    """The step that would minimise the loss if the errors were linear in the parameters."""
    step = np.zeros_like(moved)
    for _ in range(30):
        trust = weights * trust_of(errors + jacobian @ step)
        curvature = jacobian.T @ (trust[:, None] * jacobian) + np.diag(stiffness)
        step[:] = np.linalg.solve(curvature, -jacobian.T @ (trust * errors) - stiffness * moved)
    return step * min(1.0, _LONGEST_STEP / max(np.abs(step).max(), 1e-12))


def minimise(
    residuals: Residuals,
    weights: Floats,
    stiffness: Floats,
    rounds: int,
    step: float,
    start: Floats | None = None,
) -> Floats:
    """Gauss-Newton. A parameter is the log of its ratio to its prior; errors are log ratios too."""
    at = np.zeros_like(stiffness) if start is None else start
    errors, stalled = residuals(at), False
    for _ in range(rounds):
        move = linear_step(errors, slopes(residuals, at, errors, step), weights, at, stiffness)
        least = loss(errors, weights, at, stiffness)
        for share in (1.0, 0.5, 0.2, 0.05):
            tried = residuals(at + share * move)
            if loss(tried, weights, at + share * move, stiffness) < least:
                at, errors = at + share * move, tried
                break
        if loss(errors, weights, at, stiffness) > _STALLED * least:
            # The slopes may have been taken across a jump in the errors, so try others.
            if stalled:
                break
            step /= -2
        stalled = loss(errors, weights, at, stiffness) > _STALLED * least
    return at


def polish(residuals: Residuals, weights: Floats, stiffness: Floats, at: Floats) -> Floats:
    """Move one parameter at a time while that helps. With few points, slopes can mislead."""
    least = loss(residuals(at), weights, at, stiffness)
    nudges = [
        sign * size * axis for size in (0.4, 0.1) for axis in np.eye(len(at)) for sign in (1, -1)
    ]
    for nudge in nudges:
        while (tried := loss(residuals(at + nudge), weights, at + nudge, stiffness)) < least:
            at, least = at + nudge, tried
    return at
