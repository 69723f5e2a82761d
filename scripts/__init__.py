"""The contour-rl command and its presets."""
