"""Records a server's baselines, and shows plain `pytest` failing on each planted regression.

    python examples/servers/demo.py vllm|sglang

It works on a copy in a temporary folder, since each release of an engine has figures of its own.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FILES = {"vllm": "test_vllm_serve.py", "sglang": "test_sglang.py"}
REGRESSIONS = {
    "vllm": {
        "the FP8 cache is dropped": ('kv_cache_dtype="fp8"', 'kv_cache_dtype="auto"'),
        "the weights are no longer quantized": ('quant="fp8"', "quant=None"),
    },
    "sglang": {"the FP8 cache is dropped": ('kv_cache_dtype="fp8_e4m3"', 'kv_cache_dtype="auto"')},
}


def copy_example(engine, folder):
    for name in ("pytest.ini", FILES[engine]):
        shutil.copy(Path(__file__).with_name(name), folder)


def pytest(folder, *options):
    """Return its exit status and the results of its tests."""
    print("+ pytest", *options, flush=True)
    command = [sys.executable, "-m", "pytest", "--gpumem-json=results.json", *options]
    status = subprocess.call(command, cwd=folder)
    return status, json.loads((folder / "results.json").read_bytes())["tests"]


def main(engine, folder):
    copy_example(engine, folder)
    file = folder / FILES[engine]
    source = file.read_text()
    print("\n### Record, and search the request options")
    if pytest(folder, "--gpumem-update-baselines", "-v")[0]:
        sys.exit("recording failed")
    print("\n### Nothing has changed")
    if pytest(folder, "-k", "chat")[0]:
        sys.exit("the gate failed on unchanged code")
    for regression, (old, new) in REGRESSIONS[engine].items():
        print(f"\n### A planted regression: {regression}")
        file.write_text(source.replace(old, new))
        status, tests = pytest(folder, "-k", "chat")
        codes = [failure["code"] for test in tests for failure in test["failures"]]
        if status != 1 or "capacity_fell" not in codes:
            sys.exit(f"the gate did not fail on capacity when {regression}")
    print("\nThe unchanged server passed, and each planted regression failed on its capacity.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(sys.argv[1], Path(name))
