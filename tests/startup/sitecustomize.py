"""Python imports this in every process that a test starts, since conftest.py puts this folder on PYTHONPATH.

It spares a script the full garbage collections that the command spares itself in lookalike.cli.startup. They cost
seconds while PyTorch is imported, and again at exit.
"""

import atexit
import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
