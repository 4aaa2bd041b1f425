"""The settings of a training, and all the rules that choose their defaults.

A request holds the user's settings on top of a method's recipe. A plan fills in the remaining values from the data and
the hardware.
"""
