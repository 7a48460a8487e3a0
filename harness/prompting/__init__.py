"""Prompt templates, few-shot example selection, and building the messages for each sample."""
