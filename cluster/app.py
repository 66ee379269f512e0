"""The entry point of a Serve config: `import_path: cluster.app:build`."""

from cluster.serve.application import build

__all__ = ["build"]
