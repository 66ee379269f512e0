# Some engines compute prompts. Others pull the KV blocks from them and generate, with no long prompt in their way.

http_options:
  host: 127.0.0.1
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
      # Entries with one name are the roles of one model.
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          role: prefill
          max_num_batched_tokens: 2048
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          role: decode
    deployments:
      - name: Router
        num_replicas: 1
        user_config:
          api_keys: []
      - name: Engine-prefill
        num_replicas: 1
      - name: Engine-decode
        num_replicas: 2
