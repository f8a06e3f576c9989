# Set the image and the ConfigMap's values, and create the Secret:
#   kubectl create secret generic manylora --from-literal=MANYLORA_API_KEY=... \
#     --from-literal=MANYLORA_REGISTRY=postgresql://USER:PASSWORD@HOST/DATABASE [HF_TOKEN, AWS keys]
# Replicas and pickers share that registry, so adapters and usage outlive every pod.
apiVersion: v1
kind: ConfigMap
metadata:
  name: manylora
data:
  MODEL: Qwen/Qwen2.5-7B-Instruct
  ADAPTER_SOURCE: s3://YOUR-BUCKET/adapters
  REGISTRY_FILES: s3://YOUR-BUCKET/registry
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: manylora-replicas
spec:
  replicas: 2
  selector:
    matchLabels: {app: manylora-replica}
  template:
    metadata:
      labels: {app: manylora-replica}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # Fetches the base. Name adapters after it to have them on disk before the first request.
        - name: pull
          image: manylora:0.1.0
          args: [pull, $(MODEL)]
          envFrom: &environment
            - configMapRef: {name: manylora}
            - secretRef: {name: manylora}
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      containers:
        - name: server
          image: manylora:0.1.0
          args:
            - serve
            - $(MODEL)
            - --device=cuda # fail, rather than run on the CPU, if the driver is missing or too old
            - --adapter-source=$(ADAPTER_SOURCE)
            - --registry-files=$(REGISTRY_FILES)
            - --allow-runtime-lora
            - --log-format=json
            # For traces, add --otlp-traces-endpoint=grpc://COLLECTOR:4317 here and in picker.yaml.
            - --host=0.0.0.0
            # Our picker has the key. For one that has none, add --open-metrics.
            - --shutdown-timeout=100
          envFrom: *environment
          securityContext: *unprivileged
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: 1, memory: 32Gi}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          lifecycle:
            preStop:
              sleep: {seconds: 5} # gateways hear of the shutdown before the port closes
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: state, mountPath: /state}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: state, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
# For plain Envoy and for `manylora route --replica-dns`. A Gateway needs only the InferencePool.
apiVersion: v1
kind: Service
metadata:
  name: manylora-replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true # Envoy must know a pod before the picker names it
  selector: {app: manylora-replica}
  ports:
    - {name: http, port: 8000}
