"""Trying the plugin on the machine at hand: the `doctor`, `trial` and `replay` commands.

`cases/` is a user's suite. Each step runs some of it under pytest and judges the saved results, so
nothing here depends on how the plugin measures.
"""
