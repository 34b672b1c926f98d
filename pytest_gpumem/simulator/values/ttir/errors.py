class NotComputable(Exception):
    """The kernel does something that has no CPU version here, which the message names."""


class TooMuchWork(Exception):
    """The launch is above the value limit."""


class KernelAssertion(Exception):
    """One of the kernel's own assertions failed."""
