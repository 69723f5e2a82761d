"""Sampling groups of answers and contours, on vLLM or the built-in decoder."""
