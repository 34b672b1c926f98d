"""Count child processes towards the sections of the process that started them.

In the parent, a `tracker.ChildTracker` gathers each child's `Contribution` at every boundary.
In a Python child, `hook` waits for torch to initialise CUDA and then starts an `agent`, which
reports torch's own counters over a socket. Any other child is `sampled` through NVML.

Every Python child of a run imports this file, so it imports nothing.
"""
