"""Behind `ferryq tune`: a safe place to run handlers, the trials, and their plots."""
