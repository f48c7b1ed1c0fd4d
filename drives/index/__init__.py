"""An index of recorded drives, and searching it."""
