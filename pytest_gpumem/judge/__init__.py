"""Measurements, baseline and outcome in; verdict and failures out. No torch, no pytest."""
