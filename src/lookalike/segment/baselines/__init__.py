"""The baselines: sources of maps that the ADSL paper compares itself with."""
