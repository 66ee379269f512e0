"""The server: command line, HTTP API, text pipeline, routing and the Ray Serve deployments."""
