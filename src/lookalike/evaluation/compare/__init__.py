"""Comparisons that can be continued: of methods × settings × seeds, and of sources of masks."""
