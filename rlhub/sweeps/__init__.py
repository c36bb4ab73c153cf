"""Datasets x algorithms x grid points x seeds: planning them, running them, and their tables and curves."""
