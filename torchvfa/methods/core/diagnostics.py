"""What a fit reports, and the two ways in which an iteration can fail: diverging, and stopping short."""

import warnings

Diagnostics = dict[str, float]

CONVERGED = "policy/converged"  # 1 if an iteration reached its fixed point, and 0 if it stopped short


class DivergenceError(RuntimeError):
    """A method's values grew without bound. The method is left as it was before the call."""


class ConvergenceWarning(RuntimeWarning):
    """An iteration stopped before it converged. The method keeps its last or best iterate."""


def warn_unless_converged(name: str, diagnostics: Diagnostics) -> None:
    """Give a `ConvergenceWarning` that names the cause, if ``diagnostics`` say that an iteration stopped short."""
    if diagnostics.get(CONVERGED, 1):
        return
    if length := diagnostics.get("policy/cycle_length"):
        cause = f"it cycles among {length:.0f} policies, and keeps the one with the least Bellman error"
    elif diagnostics.get("value/out_of_bounds"):
        cause = "it ended on values that the rewards rule out. Use other features, or AdaptiveQ, which needs none"
    elif "solver/passes" in diagnostics:
        cause = "it has too many weights for a direct solve, and made one pass over the data. Set passes= to make more"
    elif (radius := diagnostics.get("model/spectral_radius", 0)) >= 1:
        cause = (
            f"its model's rollouts diverge (spectral radius {radius:.3g}), so its weights are not their value. "
            "Use KernelModel with a larger transition_noise, or leave that at None"
        )
    else:
        cause = "it reached its limit of iterations while its values were still changing"
    warnings.warn(f"{name} did not converge: {cause}.", ConvergenceWarning, stacklevel=3)
