"""Comparing methods and settings over seeds and folds. A comparison that was interrupted can be continued."""
