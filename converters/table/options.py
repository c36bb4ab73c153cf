"""The options that settle how a table is read."""

STEP_OPTIONS = ("files", "shift", "environment", "gaps")
"""Those that need a row for each step."""
FEATURE_OPTIONS = ("categories", "missing")
"""Those for what the cells of a step mean."""
LAYOUT_OPTIONS = ("map", "split", "bandit", "rows", "terminals", "flags", *FEATURE_OPTIONS, *STEP_OPTIONS)
"""Those that apply to every kind of file."""
TEXT_OPTIONS = ("decimal", "delimiter", "encoding", "sheet", "totals")
"""Those for text files and workbooks."""
SHIFTS = ("none", "rewards", "actions")
"""Which of a row's values belong to the row before. With the actions go the rewards."""
