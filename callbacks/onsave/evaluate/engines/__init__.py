"""The engines that run a model for a benchmark. They get tokens, and know nothing of templates or harnesses."""
