"""The debug log. It has a level of its own, so that a test's `caplog` sees it only on request."""

import logging

log = logging.getLogger("pytest_gpumem")
if log.level == logging.NOTSET:
    log.setLevel(logging.WARNING)
