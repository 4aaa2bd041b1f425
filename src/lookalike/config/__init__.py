"""From a request, the data and the hardware to one frozen plan. Every default rule is in this package."""
