# One small model on the CPU of one machine: `serve run configs/cpu.yaml`, or `serve deploy` on a running Ray cluster.
# docs/deployment.md explains each part.

http_options:
  host: 127.0.0.1
  port: 8000

controller_options:
  runtime_env:
    env_vars:
      # Tokens go through HAProxy, in place of Serve's Python proxy, which costs several times the CPU.
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      # HAProxy reloads when routers come or go. By default it cuts the streams still open 120 s later.
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "86400"

applications:
  - name: cownose
    route_prefix: /
    import_path: cluster.app:build
    runtime_env:
      env_vars:
        HF_HUB_DISABLE_TELEMETRY: "1"
    # Changing `args` restarts every replica. docs/settings.md lists the keys of a model.
    args:
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
    # These change while serving.
    deployments:
      - name: Router
        num_replicas: 1
        user_config:
          api_keys: []
      - name: Engine
        num_replicas: 1
