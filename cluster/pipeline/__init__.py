"""The one path from a request to its events, which every API shares. It knows nothing of HTTP."""
