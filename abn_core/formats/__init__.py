"""What is stored or read."""
