"""The engine core: requests, scheduling, KV blocks and the wire protocol. It imports neither torch nor Ray."""
