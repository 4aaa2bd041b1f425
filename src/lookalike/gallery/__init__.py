"""The cases that a run can search, in an embedded LanceDB table."""
