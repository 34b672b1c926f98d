collect_ignore = ["servers"]  # a project of its own, which servers/demo.py runs
