"""What tracking child processes costs a test, a Python child and a live server.

    python benchmarks/children_cost.py

Runs on the GPU if there is one, and otherwise on a simulated one. Each pair of variants is
interleaved in one run, and the lowest of several rounds is shown.

On a simulated A100 and two shared cores, tracking takes the CPU time of measuring a test with no
child from 0.37 to 0.42 ms, and of starting a Python child without torch from 25.7 to 28.1 ms.
Measuring a test beside an idle server takes 2.9 ms of wall time. The manual has the busy server's.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time

from pytest_gpumem import simulator

PROBE = "import pynvml; pynvml.nvmlInit(); assert pynvml.nvmlDeviceGetCount()"
SERVER = """
import sys, torch
held = torch.empty(1 << 20, device="cuda")
for line in sys.stdin:
    torch.empty(1 << 20, device="cuda")
    print(flush=True)
"""


def best(clock, count, **variants):
    """Milliseconds per call of each variant."""
    lowest = dict.fromkeys(variants, float("inf"))
    for _ in range(7):
        for name, call in variants.items():
            start = clock()
            for _ in range(count):
                call()
            lowest[name] = min(lowest[name], (clock() - start) / count * 1000)
    return lowest


def cpu_of_children():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main():
    if subprocess.run([sys.executable, "-c", PROBE], capture_output=True).returncode:
        simulator.activate("a100-40gb")
    import torch

    from pytest_gpumem.measure.children.tracker import ChildTracker
    from pytest_gpumem.measure.measurement import Needs
    from pytest_gpumem.measure.meter import Meter

    def one_test(meter, body=lambda: None):
        span = meter.open("", Needs())
        body()
        meter.peek(span)
        meter.close(span)

    torch.empty(1, device="cuda")
    plain = simulator.without_simulation(os.environ)
    closed = ChildTracker()
    closed.close()
    tracker = ChildTracker()
    tracker.start()
    alone, tracking = Meter(closed), Meter(tracker)
    tracked = simulator.without_simulation(os.environ)
    print("simulated GPU" if simulator.active() else torch.cuda.get_device_name())

    ms = best(time.process_time, 200, off=lambda: one_test(alone), on=lambda: one_test(tracking))
    print(f"test with no child, CPU: {ms['on']:.3f} ms, and {ms['off']:.3f} ms with no tracking")

    with tempfile.TemporaryDirectory() as cache:
        compiled = {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}  # as if installed

        def start(environ):
            command = [sys.executable, "-c", ""]
            return lambda: subprocess.run(command, env=environ | compiled, check=True)

        ms = best(cpu_of_children, 10, off=start(plain), on=start(tracked))
    print(f"Python child without torch, CPU: {ms['on']:.1f} ms, and {ms['off']:.1f} ms untracked")

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER], text=True, **pipes) as server:

        def request():
            print(file=server.stdin, flush=True)
            server.stdout.readline()

        request()
        variants = {"idle": lambda: one_test(tracking), "used": lambda: one_test(tracking, request)}
        ms = best(time.perf_counter, 10, **variants)
    print(f"test beside an idle server, wall: {ms['idle']:.1f} ms")
    print(f"test that uses a server, wall: {ms['used']:.1f} ms")
    tracker.close()


if __name__ == "__main__":
    main()
