"""What runs inside a benchmark job: the model's folder, its server, and the harness, program or function."""
