"""Ways to run the exported graphs, behind one contract."""
