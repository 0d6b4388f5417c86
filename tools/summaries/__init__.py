"""`flowprofile summarize`: clip discovery, the job for one clip, and the manifest."""
