"""Python imports this as it starts, in each process of a traced job. It arms the tracer once torch has been imported.

Only this folder is put on the job's path, so the job may run in another environment than traincast's.
"""

import atexit
import contextlib
import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

_HERE = Path(__file__).absolute().parent


def _tracers(name: str) -> Any:
    if "traincast_tracers" not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location("traincast_tracers", _HERE.parent / "__init__.py")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    return importlib.import_module(f"traincast_tracers.{name}")


def _call(module: str, function: str) -> None:
    try:
        getattr(_tracers(module), function)()
    except Exception as error:
        sys.stderr.write(f"traincast: warning: the tracer could not start ({error!r}); the job goes on untraced\n")


def _is_asked(setting: str) -> bool:
    return bool(json.loads(os.environ.get("TRAINCAST_TRACE", '{"settings": {}}'))["settings"].get(setting))


def _arm() -> None:
    if not _is_asked("fake"):
        _call("script", "arm")
        return
    try:
        _tracers("fake.session").arm()
    except Exception as error:  # the script must not run for real
        sys.stderr.write(f"traincast: --fake cannot run with this release of torch ({error!r})\n")
        os._exit(2)


class _AfterTorch:
    """An import finder that leaves the finding to the others."""

    busy = False

    def find_spec(self, name: str, _path: Any = None, _target: Any = None) -> Any:
        if name != "torch" or self.busy:
            return None
        self.busy = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.busy = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_arm(module: Any) -> None:
                execute(module)
                if module.__name__ == "torch" and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _arm()

            spec.loader.exec_module = execute_then_arm
        return spec


def _run_shadowed() -> None:
    """Run the sitecustomize that this one hides, if there is one."""
    sys.path[:] = [entry for entry in sys.path if entry != str(_HERE)]
    own = sys.modules.pop("sitecustomize")
    try:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", own)


if __name__ == "sitecustomize":
    if "TRAINCAST_TRACE" in os.environ:
        if os.environ.get("TRAINCAST_TRACE_PID") == str(os.getpid()):
            atexit.register(_call, "inject", "warn_if_untraced")
        if _is_asked("fake") and not _is_asked("walled"):
            _call("fake.older_files", "OlderFiles")
        if _is_asked("offline"):
            _call("fake.downloads", "explain_downloads")
        if "torch" in sys.modules:
            _arm()
        else:
            sys.meta_path.insert(0, _AfterTorch())
    _run_shadowed()
