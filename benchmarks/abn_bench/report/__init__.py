"""What the suites found, as JSON and as a page."""
