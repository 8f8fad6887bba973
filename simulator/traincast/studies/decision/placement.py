"""A job's step when a scheduler scatters its nodes, and when the switches also hash its flows to paths."""

from functools import cache

from traincast.predict.request import Request
from traincast.studies.decision.what_if import changed, speed_of

PLACEMENTS = ("packed", "scattered", "scattered with ECMP")


def placement_factors(request: Request) -> list[float]:
    """Return the step under each of PLACEMENTS, over the step as it was asked for.

    One switch has no placements, and a torus or a dragonfly keeps its adaptive routing.
    """
    shape = request.case.topology.network.shape
    if shape == "switch" or request.case.settings.nodes == 1:
        return [1.0] * len(PLACEMENTS)
    packed, scattered = (changed(request, "placement", name) for name in ("packed", "random"))
    hashed = scattered if shape in ("torus", "dragonfly") else changed(scattered, "network.routing", "ecmp")
    speed = cache(speed_of)
    return [speed(request) / speed(one) for one in (packed, scattered, hashed)]
