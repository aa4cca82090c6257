"""onsave's graders, and the sandbox for model-written code. They run in a harness's interpreter, without onsave."""
