"""`trace --fake`: runs a command behind the wall, and brings out only its recording."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from traincast_tracers.errors import UsageError
from traincast_tracers.fake.wall import wall
from traincast_tracers.inject import check_command, traced_environment
from traincast_tracers.launchers import read_launch
from traincast_tracers.output import FAKE_FILE, check_fake_folder, write_fake
from traincast_tracers.settings import Settings

_OUTLET = "/dev/traincast"  # inside the wall, the one real folder: no script clears /dev as it may clear /tmp
# Libraries that would otherwise retry for minutes before they turn to their caches.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}
# By these, MPI finds its launcher, which is outside the wall. Without them it starts alone.
_LAUNCHER_CONTACTS = ("PMIX_SERVER_", "PMIX_NAMESPACE", "PMIX_ID", "OMPI_MCA_", "PMI_FD", "PMI_PORT")


def run_fake(command: list[str], settings: Settings, *, protected: bool, network: bool) -> int:
    """Record one step of the command, and return its exit status.

    Raises UsageError if it cannot be started or walled in, or if no recording could be kept.
    """
    check_fake_folder(folder := Path(settings.output).absolute())
    check_command(command)
    if read_launch(os.environ).rank:  # rank 0 records for all
        return 0
    environment = dict(os.environ)
    start = wall(_likely_written(command), network=network) if protected else []
    if protected and not network:
        kept = {name: value for name, value in environment.items() if not name.startswith(_LAUNCHER_CONTACTS)}
        environment = (kept if read_launch(os.environ).launcher != "none" else environment) | _OFFLINE
    with tempfile.TemporaryDirectory(prefix="traincast-") as outlet:
        if protected:
            start += ["--bind", outlet, _OUTLET, "--chdir", str(Path.cwd()), "--"]
        inside = dataclasses.replace(
            settings, output=_OUTLET if protected else outlet, walled=protected, offline=protected and not network
        )
        status = _run([*start, *command], traced_environment(environment, inside))
        if Path(outlet, FAKE_FILE).exists():
            write_fake(folder, json.loads(Path(outlet, FAKE_FILE).read_bytes()))
        elif status == 0:
            raise UsageError("nothing was recorded: the command must train for two steps in PyTorch")
    return status


def _likely_written(command: list[str]) -> list[Path]:
    """Return the usual places for output, and those that the command line or the environment names."""
    named = [word.rpartition("=")[2] for word in (*command, *os.environ.values())]
    places = [".", "~", "/tmp", "/var/tmp", *(word for word in named if word.startswith(("/", "~", ".")))]
    return [Path(os.path.realpath(os.path.expanduser(place))) for place in {*places, *os.listdir()}]  # noqa: PTH111, PTH208


def _run(command: list[str], environment: dict[str, str]) -> int:
    """Run the command to its end, which a signal to this process brings on, and return its status as a shell would."""
    with subprocess.Popen(command, env=environment) as process:
        for number in (signal.SIGTERM, signal.SIGINT, *([signal.SIGHUP] if sys.platform != "win32" else [])):
            signal.signal(number, lambda *_: process.terminate())
    return process.returncode if process.returncode >= 0 else 128 - process.returncode
