"""What the chat-shaped protocols share: a conversation in, and an answer's parts out."""
