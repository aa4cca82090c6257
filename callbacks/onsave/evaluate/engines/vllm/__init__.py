"""`backend: vllm`: the engine on a vLLM server that the job starts."""
