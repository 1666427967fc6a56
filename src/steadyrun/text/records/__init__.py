"""Chats, prompts with answers and preference pairs: from rows, through a template, to tokens."""
