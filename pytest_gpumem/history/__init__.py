"""The `diff` and `log` commands: how baselines have changed, from git alone."""
