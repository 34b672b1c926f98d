"""pytest's hooks: around each test, and at the end of a run."""
