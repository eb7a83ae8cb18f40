"""Exact shared-work scoring on transformers. It imports no other part of the project but `errors`."""
