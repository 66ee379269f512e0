# Engines on several nodes, with GPUs if the cluster has any. Start the nodes that hold only engines with
#     ray start --address HEAD:6379 --labels cownose-role=engine

# Clients connect to the head, so that no stream passes through a node that may be lost.
proxy_location: HeadOnly
http_options:
  host: 0.0.0.0
  port: 8000

# configs/cpu.yaml explains these.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "86400"
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      RAY_SERVE_HAPROXY_RETRY_ON: "conn-failure\n    no option splice-request"

applications:
  - name: cownose
    route_prefix: /
    import_path: cluster.app:build
    runtime_env:
      env_vars:
        HF_HUB_DISABLE_TELEMETRY: "1"
    args:
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
    deployments:
      - name: Router
        num_replicas: 1
        ray_actor_options:
          num_cpus: 0
          # A lost router cuts its streams, and a lost engine does not. So routers keep off the engines' nodes.
          label_selector:
            cownose-role: "!engine"
        user_config:
          api_keys: []  # Add at least one: with none, the deployment is refused.
      - name: Engine
        num_replicas: 3
