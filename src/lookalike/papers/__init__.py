"""Code that only reproduces table VI of the ADSL paper. Only `segment compare` imports it."""
