"""Pictures in a conversation: from a URL to the tiles that a vision encoder takes."""
