"""What the scenarios' children do. Most are forks, which need not import torch again."""

import contextlib
import gc
import multiprocessing
import sys

# No collection need walk torch's objects, which would take as long again as importing them.
gc.disable()
import torch  # noqa: E402

gc.freeze()
gc.enable()

MiB = 1 << 20
FORK = multiprocessing.get_context("fork")
KEPT = []


def alloc(mib, device="cuda"):
    return torch.empty(int(mib * MiB), dtype=torch.uint8, device=device)


def spike(mib=48):
    """Too brief for any sampling to see."""
    KEPT.append(alloc(1))
    alloc(mib - 1)


def keep(mib):
    KEPT.append(alloc(mib))


def matmul():
    """Holds 3 MiB, and a cuBLAS workspace."""
    torch.ones(512, 512, device="cuda") @ torch.ones(512, 512, device="cuda")


def run(function, *args, context=FORK):
    child = context.Process(target=function, args=args)
    child.start()
    child.join()
    return child.exitcode


class Worker:
    """A fork that calls whatever it is sent."""

    def __init__(self):
        self._pipe, theirs = FORK.Pipe()
        self.process = FORK.Process(target=self._serve, args=(theirs,))
        self.process.start()
        self.pid = self.process.pid

    def send(self, function, *args):
        self._pipe.send((function, args))

    def call(self, function, *args):
        self.send(function, *args)
        assert self._pipe.poll(60)
        return self._pipe.recv()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()

    @staticmethod
    def _serve(pipe):
        with contextlib.suppress(EOFError):
            while True:
                function, args = pipe.recv()
                pipe.send(function(*args))


if __name__ == "__main__":
    exec(sys.argv[1])
