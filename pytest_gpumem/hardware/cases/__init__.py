"""The tests that the steps run. Each `case_*.py` is copied to a scratch project."""
