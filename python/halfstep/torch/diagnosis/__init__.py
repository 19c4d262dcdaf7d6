"""Explains why a run overflows or collapses, and keeps it alive."""
