"""Turn torch's allocator counters and NVML into measurements. Knows nothing of pytest.

Every Python child of a run imports this file, so it imports nothing.
"""
