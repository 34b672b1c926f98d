"""Runs Triton's intermediate form, TTIR, on the CPU.

Triton's own interpreter will not do: it patches `triton.language` for every thread, takes one
program at a time, and lacks the math library and the bfloat16 arithmetic that Inductor uses. TTIR
is what the GPU's code is compiled from, with every type settled and every helper inlined.
"""
