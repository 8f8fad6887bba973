"""Predict how a training job scales on a cluster you don't have. All that is not named here is internal."""

# Loading the package `predict` binds its name here, so that must happen before the function takes the name.
import traincast.predict  # noqa: F401
from traincast.api import Results, calibrate, check, collective, inspect, plan, predict, run
from traincast.errors import InputError

__all__ = ["InputError", "Results", "calibrate", "check", "collective", "inspect", "plan", "predict", "run"]
