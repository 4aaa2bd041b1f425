"""The cases that a run can search, in an embedded LanceDB table."""

import os

# LanceDB reads this variable when it is imported. Its warnings are meant for its developers, not for our users.
os.environ.setdefault("LANCEDB_LOG", "error")
