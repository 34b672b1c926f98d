"""`--gpumem-trace`: which lines, kinds of memory and modules are behind a figure.

In each process a `Tracer` labels the allocator's history. pytest's process adds the labelled logs
to each section's `Trace`.
"""
