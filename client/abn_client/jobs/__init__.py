"""Work on many files, saved as it goes."""
