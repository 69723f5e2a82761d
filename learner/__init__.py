"""The DeepSpeed engine, advantages and the DECT-GRPO loss."""
