"""Samples, masks, the records that stages hand over, importers, the Parquet store and the sampler."""
