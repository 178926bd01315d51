"""Self-contained HTML pages: the report of a run or a comparison, and the hand-in."""
