"""The cases that a run can search, in an embedded LanceDB table."""

import os

# Read when the library is loaded. Its warnings are for its own developers.
os.environ.setdefault("LANCEDB_LOG", "error")
