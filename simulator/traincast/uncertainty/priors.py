"""How far the model's expected values may be off before a job is measured.

`python -m benchmarks.priors fit` fits them to the published runs of `traincast validate`, with each source
counted once. benchmarks/README.md has the method and the errors.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from traincast.fitted import FITTED, under


@dataclass(frozen=True)
class Priors:
    # Standard deviations of a figure's logarithm (0.7 is a factor of two): on its fast side, and on its slow side.
    spreads: Mapping[str, Sequence[float]]
    # Scales of the logarithm of a step that no figure explains: in all `distributed` jobs; at each `size`; added by
    # each `doubling` of the ranks; and, by transport ("node" within one), in proportion to the share lost to scaling.
    residuals: Mapping[str, float]

    def figures(self) -> dict[str, float]:
        """Return them by their names in the register."""
        sides = {
            f"spread/{side}/{name}": pair[at] for name, pair in self.spreads.items() for at, side in enumerate(_SIDES)
        }
        return sides | {f"residual/{name}": scale for name, scale in self.residuals.items()}


_SIDES = ("fast", "slow")
PRIORS = Priors(
    {name: [FITTED[f"spread/{side}/{name}"] for side in _SIDES] for name in under("spread/fast")}, under("residual")
)

DEVIATIONS = 1.2816  # a normal variable is within this many standard deviations 80% of the time
# Some clusters follow the model to a percent and some to a tenth, so a series' residuals are Student's distribution
# with this many degrees of freedom.
RESIDUAL_TAILS = 4.0
# Spreads fitted to a few sources understate the next one's. A residual, and a latent factor, that none of a job's own
# runs bears on is drawn this many times wider: chosen so that intervals hold about 80% of a source that is left out.
NEW_RESIDUAL_WIDENING, NEW_FACTOR_WIDENING = FITTED["widening/residual"], FITTED["widening/factor"]
# One node shows nothing of the network's state, of other tenants or of shared storage, and sources that are left out
# miss by more than their links' spreads allow. Until a run or a benchmark has crossed the network, a further residual
# grows with the share of the step that is lost to scaling, and with each doubling of the nodes.
UNTRIED_NETWORK = under("untried-network")

# Spreads that the table cannot fit, since none of its jobs was traced or ran on a calibrated topology. All assumed.
KNOWN_JITTER_SPREAD = 0.6  # a traced jitter: a few steps' estimate, and the shape of its tail
STATED_RATE_SPREAD = 0.2  # a topology's own figure for its TCP stack
CALIBRATED_RESIDUAL = 0.04  # with a calibration's own error, in place of the transport's residual
GUESSED_SPREAD = 0.6  # added for an unknown network's links, and for all if the model or the library is unknown
GUESSED_TCP_FAST_SPREAD = 0.9  # a TCP line of unstated rate may well be 25 to 100 Gbit/s, where 10 is assumed
GUESSED_SETTING_SPREAD = 0.2  # of compute, for a schedule or recomputation that a table names and that is not known
OWN_SHARE = FITTED["own-share"]
LAYOUT_RESIDUAL = FITTED["layout-residual"]
HOST_RESIDUAL = FITTED["host-residual"]
KNOWN_FRAMEWORK_SHARE = FITTED["known-framework-share"]
REPEAT_SPREAD = 0.007  # between two runs of one job
