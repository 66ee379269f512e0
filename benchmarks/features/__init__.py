"""Times each feature beside a baseline, on the real server."""
