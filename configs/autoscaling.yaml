# Engines come and go with their load, down to none.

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
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          max_num_seqs: 32
    deployments:
      - name: Router
        num_replicas: 1
        user_config:
          api_keys: []
      - name: Engine
        autoscaling_config:
          min_replicas: 0
          initial_replicas: 1
          max_replicas: 4
          # Running and waiting requests for each engine. Half of max_num_seqs leaves room to grow while one starts.
          target_ongoing_requests: 16
          look_back_period_s: 20
          upscale_delay_s: 10
          downscale_delay_s: 120
          downscale_to_zero_delay_s: 600
          policy:
            policy_function: cluster.serve.autoscaling:by_load
