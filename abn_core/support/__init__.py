"""Files, the console and the machine: nothing about video."""
