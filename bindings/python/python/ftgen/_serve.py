"""`ftgen exec -- transformers serve`: the server loads its models through `ftgen.hf.load`."""

from __future__ import annotations

import atexit
import json
import os
import sys
import threading
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import ftgen
from ftgen._experts import INSTANCES

# The server has no plug-ins, so this replaces a private method. These releases have it as it is used here.
KNOWN_RELEASES = ("5.27.",)
REPORT_SECONDS = 0.5


def adapt(model_manager: ModuleType) -> None:
    version = sys.modules["transformers"].__version__
    if not version.startswith(KNOWN_RELEASES):
        print(f"ftgen: warning: transformers {version} is not known to ftgen, and runs without it", file=sys.stderr)
        return
    stock = model_manager.ModelLoader._load_model

    def load_model(loader: Any, model_id: str, *arguments: Any, **keywords: Any) -> Any:
        path, revision, gguf_file = model_manager.parse_model_id(model_id)
        options = json.loads(os.environ.get("FTGEN_OPTIONS") or "{}")
        options |= dict(revision=revision, dtype=loader.dtype, device_map=loader.device)
        options |= dict(attn_implementation=loader.attn_implementation, trust_remote_code=loader.trust_remote_code)
        try:
            if gguf_file or loader.get_quantization_config():
                raise ftgen.Error("ftgen serves neither a GGUF file nor --quantization under transformers")
            model = ftgen.hf.load(path, **options)
        except ftgen.Error as error:
            print(f"ftgen: {path} is left to transformers: {error}", file=sys.stderr)
            _report.declined.append({"layer": None, "reason": str(error)})
            _report.write()
            return stock(loader, model_id, *arguments, **keywords)
        experts = model.ftgen_experts
        print(f"ftgen: serving {len(experts.layers)} expert layers of {path} on {experts.backend}", file=sys.stderr)
        _report.watch(experts)
        return model

    model_manager.ModelLoader._load_model = load_model


class _Report:
    """What `ftgen exec` gathers. The server ends its workers by a signal, so it is kept current while they run."""

    def __init__(self) -> None:
        self.declined: list[dict[str, Any]] = []
        self._instances: list[dict[str, Any]] = []
        self._steps: dict[int, int] = {}
        self._written, self._lock = "", threading.Lock()

    def watch(self, experts: ftgen.Experts) -> None:
        """The instance's own report is taken now: reading the GPU's counters later could break a capture."""
        if not self._instances:
            threading.Thread(target=self._keep_writing, daemon=True).start()
            atexit.register(self.write)
        self._instances.append(experts.report())

    def write(self) -> None:
        with self._lock:
            self._steps |= {handle: experts._steps for handle, experts in list(INSTANCES.items())}
            steps = sum(self._steps.values())
            text = json.dumps({"steps": steps, "declined": self.declined, "instances": self._instances})
            folder = Path(os.environ.get("FTGEN_REPORT", ""))
            if text != self._written and folder.name and folder.is_dir():
                pending = folder / f"python-{os.getpid()}"
                pending.write_text(text)
                pending.replace(pending.with_suffix(".json"))
                self._written = text

    def _keep_writing(self) -> None:
        while True:
            self.write()
            time.sleep(REPORT_SECONDS)


_report = _Report()
