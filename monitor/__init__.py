"""Metrics, progress and pictures."""
