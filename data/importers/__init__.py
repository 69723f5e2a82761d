"""Readers of the annotation formats that users bring."""
