"""The nodes that analyze frames: flow, fpi, mkr, events, classifier and labelling."""
