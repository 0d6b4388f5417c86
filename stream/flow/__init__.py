"""Dense optical flow, and its energy over the regions that changed."""
