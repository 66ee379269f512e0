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
      # By default a frozen engine keeps its GPU and memory for the whole draining time.
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      # Once HAProxy 2.8 has spliced a request's body, it misses that the client has left, and the engine works on.
      # Serve has no setting for splicing, but copies this one into HAProxy's config. The first line is its default.
      RAY_SERVE_HAPROXY_RETRY_ON: "conn-failure\n    no option splice-request"

applications:
  - name: cownose
    route_prefix: /
    import_path: cluster.app:build
    runtime_env:
      env_vars:
        HF_HUB_DISABLE_TELEMETRY: "1"
    # Changing `args` restarts every replica. docs/settings.md lists the keys of a model.
    args:
      device: cpu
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
