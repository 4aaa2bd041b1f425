"""Code that only reproduces table VI of the ADSL paper. No other package depends on it."""
