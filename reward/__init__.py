"""Reward functions, transport and credits."""
