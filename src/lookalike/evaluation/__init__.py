"""Scoring runs, and comparing them."""
