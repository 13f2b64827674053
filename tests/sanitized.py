"""The native module, or the build with a sanitizer that scripts/check_native.py names."""

import importlib.util
import os

import mlx.core as mx

from mlx_expert_pager import native

if path := os.environ.get("MEP_TEST_MODULE"):
    mx.set_cache_limit(0)  # A larger buffer that is reused would hide an overrun.
    spec = importlib.util.spec_from_file_location("_native", path)
    spec.loader.exec_module(MODULE := importlib.util.module_from_spec(spec))
    native.module = lambda: MODULE
else:
    MODULE = native.module()
