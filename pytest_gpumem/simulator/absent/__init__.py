"""What stands in for the other ranks, outside NCCL, while one process plays one of many.

The rule is that of standin/alone.c: each is taken to send what this rank sends, and the result is
marked. Every patch here lasts as long as `patches.ONE_RANK`.
"""
