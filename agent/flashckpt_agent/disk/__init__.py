"""From slot to storage: write, commit, retain."""
