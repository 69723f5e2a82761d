"""The loops that drive every stage, and where their workers run."""
