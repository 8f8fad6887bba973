import math

import numpy as np
import pytest
from benchmarks import priors as command

from traincast.files.table import read_table
from traincast.runs.validation import PUBLISHED
from traincast.uncertainty.factors import LatentFactor, logarithms
from traincast.uncertainty.posterior import normal_draws
from traincast.uncertainty.priors import PRIORS


def figures(priors, values):
    spreads = {(name, side): one for name, pair in priors.spreads.items() for side, one in enumerate(pair) if one}
    return spreads | dict(priors.residuals) | values


def test_the_shipped_priors_are_those_that_the_command_fits():
    """A round can move a figure by 65%, and chance alone by a fifth. If this fails, rerun its `fit`."""
    shipped, refitted = (
        figures(PRIORS, command.expected_values()),
        figures(*command.next_round(read_table(PUBLISHED).rows, PRIORS)),
    )
    moves = {name: abs(math.log(refitted[name] / value)) for name, value in shipped.items()}
    assert {name: move for name, move in moves.items() if move > math.log(1.3)} == {}
    assert np.mean(list(moves.values())) < 0.05


def test_the_command_recovers_known_spreads_from_many_sources():
    slower = logarithms([LatentFactor("", "tcp", 0.4, 0.9, "")], normal_draws("truth")[::8, None])
    samples = [
        command.Sample(str(at), {"tcp/sockets": np.full((1, command.DRAWS), value)}, np.zeros((command.DRAWS, 1)), {})
        for at, value in enumerate(slower[:, 0])
    ]
    priors, _ = command.most_likely(samples, PRIORS, command.expected_values(), stride=1.0)
    assert priors.spreads["tcp/sockets"] == pytest.approx([0.4, 0.9], rel=0.2)
