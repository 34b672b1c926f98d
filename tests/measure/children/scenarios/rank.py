"""As pytorch/pytorch#135279: every rank touches GPU 0 before choosing its own."""

import os
import sys

from work import torch


def train(rank, program):
    if program == "faulty":
        torch.cuda.synchronize()
    elif program == "scalar":
        torch.zeros(1, device="cuda")
    torch.cuda.set_device(rank)
    torch.empty((rank + 1) * 16 << 20, dtype=torch.uint8, device="cuda")


if __name__ == "__main__":
    train(int(os.environ["LOCAL_RANK"]), sys.argv[1])
