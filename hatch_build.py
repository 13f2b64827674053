"""Builds the native module as a part of the package's build. If that fails, the build goes on."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = "mlx_expert_pager/native"


class NativeHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sources = Path(self.root) / NATIVE
        build = runpy.run_path(str(sources / "build.py"))["build"]
        if version == "editable":
            build(sources)
            return
        self._out = tempfile.TemporaryDirectory()
        made = build(Path(self._out.name))
        build_data["force_include"] |= {str(path): f"{NATIVE}/{path.name}" for path in made}
        if len(made) > 1:
            build_data.update(pure_python=False, infer_tag=True)
