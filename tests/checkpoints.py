"""Reads what a checkpoint holds."""

import safetensors


def layout(folder):
    """Each saved tensor's type and shape. The length of a description depends on its numbers."""
    found = {}
    for path in folder.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                part = file.get_slice(name)
                found[name] = part.get_dtype(), "quant_state" in name or part.get_shape()
    return found
