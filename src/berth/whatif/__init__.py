"""Plan, explain and their kin, as functions that return values."""
