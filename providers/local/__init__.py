"""Shared code of the local adapters: chat templates, label decoding and Ray replicas."""
