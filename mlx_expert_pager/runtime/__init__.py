"""The MLX side: the budget, the pools, the paged layer and loading."""

import os
import sys

if sys.platform == "darwin":
    # Metal commits a command buffer once its inputs pass about 40M elements, and one pool alone
    # does. MLX reads this when it first uses the GPU.
    os.environ.setdefault("MLX_MAX_MB_PER_BUFFER", "8192")
else:
    # Prefill's waves make many different CUDA graphs, and MLX would raise when its cache churns.
    os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
