from lookalike.inference.whitening import *
