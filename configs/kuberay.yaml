# A KubeRay RayService. Build the image from the Dockerfile, and push it where the cluster can pull it:
#     docker build -t cownose:0.1.0 .
#     kubectl create secret generic hugging-face --from-literal token=...    # for a private or gated model
#     kubectl apply -f configs/kuberay.yaml
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: cownose
spec:
  serveConfigV2: |
    # Clients connect to the head, so that no stream passes through a node that may be lost.
    proxy_location: HeadOnly
    http_options:
      host: 0.0.0.0
      port: 8000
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
          device: gpu
          wait_for_gpus: true  # The workers' pods may start after the head's.
          models:
            - model: Qwen/Qwen3-8B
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
            num_replicas: 2
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-head
              image: cownose:0.1.0
              env:
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hugging-face, key: token, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {cpu: "4", memory: 8Gi}
    workerGroupSpecs:
      # These pods run no proxy, so KubeRay shows them as not ready, which keeps them out of the Service.
      - groupName: engines
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          labels: cownose-role=engine
        template:
          spec:
            containers:
              - name: ray-worker
                image: cownose:0.1.0
                env:
                  - name: HF_TOKEN
                    valueFrom:
                      secretKeyRef: {name: hugging-face, key: token, optional: true}
                resources:
                  requests: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
