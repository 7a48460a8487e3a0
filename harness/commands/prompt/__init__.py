"""`harness prompt`: print the messages that a model would receive."""
