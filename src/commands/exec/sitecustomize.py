"""`ftgen exec` puts this first on PYTHONPATH, so every Python that its command starts runs it, workers included.

It waits until an engine's module is imported, and then lets ftgen's adapter for that engine change it.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

ADAPTERS = {
    "freetoken.engine.engine": "ftgen._engines.freetoken",
    "transformers.cli.serving.model_manager": "ftgen._engines.transformers_serve",
}


class EngineWatcher:
    def find_spec(self, name: str, path: list[str] | None = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in ADAPTERS else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            if importlib.util.find_spec("ftgen") is None:
                print(f"ftgen: warning: {sys.executable} lacks the ftgen package; pip install it", file=sys.stderr)
            else:
                importlib.import_module(ADAPTERS[name]).adapt(module)

        spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


def run_the_one_that_this_hides() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    hidden = PathFinder.find_spec(__name__, others)
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))


sys.meta_path.insert(0, EngineWatcher())  # type: ignore[arg-type]
run_the_one_that_this_hides()
