"""What is checked before step 1: the recipe (`preflight`), its benchmarks and data sets, and the live model."""
