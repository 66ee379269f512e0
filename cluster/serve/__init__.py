"""The Ray Serve deployments, and the launcher of an embedded cluster. No other package imports Ray."""
