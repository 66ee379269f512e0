"""The Cownose client SDK and the public types."""
