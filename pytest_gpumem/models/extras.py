"""A clear error for a missing optional package."""

from __future__ import annotations

import importlib.util


def require(*packages: str, purpose: str) -> None:
    """Look for `packages` without importing them: importing bitsandbytes starts CUDA."""
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        names = [name.replace("_", "-") for name in missing]
        raise ModuleNotFoundError(
            f"{purpose} needs {' and '.join(names)}; run: pip install {' '.join(names)}",
            name=missing[0],
        )
