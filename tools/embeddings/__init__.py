"""The input and the output files of `flowprofile embed`."""
