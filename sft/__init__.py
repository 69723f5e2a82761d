"""The supervised objectives: stage I (grounding) and stage II (grounding and contours)."""
