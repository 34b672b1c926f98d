NEED_LAG = set()
CAUSES = {}
TOO_SLOW = {"test_cudnn_multiple_threads_same_device"}
