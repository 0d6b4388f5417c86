"""Camera groups on worker processes, and the coordinator that gathers their results."""
