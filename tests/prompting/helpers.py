"""Helpers for the tests of `harness.prompting`."""


def get_prompt_messages(cli, options=""):
    """Return the messages that `harness prompt` shows for the toy benchmark."""
    [record] = cli.json(f"prompt --data toy {options}")
    return record["messages"]


def join_contents(messages):
    return "\n".join(message["content"] for message in messages)
