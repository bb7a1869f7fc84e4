"""Generates and compiles the kernel that runs one tile of an analyzed loop."""
