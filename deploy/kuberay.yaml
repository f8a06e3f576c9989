# The Ray Serve application of examples/ray on KubeRay, with adapters from S3. docs/guide/fleet.md has the image.
# Set the image, the role and the bucket, and create the Secret:
#   kubectl create secret generic manylora --from-literal=MANYLORA_API_KEY=... [HF_TOKEN]
apiVersion: v1
kind: ServiceAccount
metadata:
  name: manylora-s3
  annotations:
    # The role needs s3:ListBucket and s3:GetObject on the adapters' prefix.
    eks.amazonaws.com/role-arn: arn:aws:iam::YOUR-ACCOUNT:role/YOUR-ROLE
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: manylora
spec:
  serveConfigV2: |
    applications:
      - name: manylora
        import_path: serve_app:build
        route_prefix: /
        args:
          model: Qwen/Qwen2.5-7B-Instruct
          adapter_source: s3://YOUR-BUCKET/adapters
          device: cuda # fail, rather than run on the CPU, if the driver is missing or too old
          num_replicas: 2
          tensor_parallel_size: 1
  rayClusterConfig:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # keeps the engines off the head
      template:
        spec:
          serviceAccountName: manylora-s3
          containers:
            - name: head
              image: manylora-ray:0.1.0
              env: &environment
                - {name: PYTHONPATH, value: /opt/manylora/examples/ray}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              envFrom: &secrets
                - secretRef: {name: manylora}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            # The workers read the adapters. Without this line they run as the namespace's default account.
            serviceAccountName: manylora-s3
            containers:
              - name: worker
                image: manylora-ray:0.1.0
                env: *environment
                envFrom: *secrets
                resources: # as many GPUs as tensor_parallel_size
                  requests: {cpu: "4", memory: 32Gi}
                  limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: 1}
