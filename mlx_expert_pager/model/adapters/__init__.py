"""LoRA adapters: their files, their arithmetic, and which one is in use."""

from .file import AdapterFile
from .loaded import Adapters, adapters_of, check_adapter

__all__ = ["AdapterFile", "Adapters", "adapters_of", "check_adapter"]
