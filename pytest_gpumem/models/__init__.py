"""Full-size transformers models for memory tests, and what they should need.

Importing this package imports neither torch nor transformers; its functions do.
"""

from pytest_gpumem.models.audit import NotQuantizedError, UnquantizedWeightsWarning
from pytest_gpumem.models.configs import known_models, load_config
from pytest_gpumem.models.estimates import kv_cache_bytes, logits_bytes, weight_bytes
from pytest_gpumem.models.hollow import write_hollow_checkpoint
from pytest_gpumem.models.loading import load
from pytest_gpumem.models.quants import QUANTS

__all__ = [
    "QUANTS",
    "NotQuantizedError",
    "UnquantizedWeightsWarning",
    "known_models",
    "kv_cache_bytes",
    "load",
    "load_config",
    "logits_bytes",
    "weight_bytes",
    "write_hollow_checkpoint",
]
