"""The `compare` command: methods × settings × seeds on one split, one backbone and one budget of steps."""
