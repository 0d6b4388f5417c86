"""`flowprofile recap`: a report on a time range of the history, or on a long video."""
