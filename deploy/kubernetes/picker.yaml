apiVersion: v1
kind: ServiceAccount
metadata:
  name: manylora-picker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: manylora-picker
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: manylora-picker
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: manylora-picker}
subjects:
  - {kind: ServiceAccount, name: manylora-picker}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: manylora-picker
spec:
  replicas: 2 # pickers agree without talking, so there is no leader
  selector:
    matchLabels: {app: manylora-picker}
  template:
    metadata:
      labels: {app: manylora-picker}
    spec:
      serviceAccountName: manylora-picker
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: picker
          image: manylora:0.1.0
          # With ../envoy.yaml, add --fallback-endpoints=1. Without the InferencePool CRD, replace --pool-name by
          # --endpoint-selector=app=manylora-replica and --endpoint-target-ports=8000.
          args:
            - route
            - --picker
            - --pool-name=manylora
            - --registry-files=$(REGISTRY_FILES)
            - --log-format=json
            - --host=0.0.0.0
            - --shutdown-timeout=100
          envFrom:
            - configMapRef: {name: manylora}
            - secretRef: {name: manylora}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          ports:
            - {name: grpc, containerPort: 9002}
            - {name: health, containerPort: 9003}
            - {name: metrics, containerPort: 9090}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 4Gi}
          readinessProbe:
            grpc: {port: 9003, service: readiness}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 9003, service: liveness}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: state, mountPath: /state}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: state, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: manylora-picker
spec:
  selector: {app: manylora-picker}
  ports:
    - {name: grpc, port: 9002, appProtocol: http2}
    - {name: metrics, port: 9090}
