"""Run folders, caches, atomic writes and format versions."""
