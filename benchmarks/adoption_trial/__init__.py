"""The parts of benchmarks/adoption.py."""
