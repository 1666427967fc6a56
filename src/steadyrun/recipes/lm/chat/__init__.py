"""Records as examples: training on chats and pairs, and using what was trained."""
