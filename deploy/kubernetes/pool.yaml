# Needs the Gateway API Inference Extension's CRDs. Name this pool as the backend of an HTTPRoute.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: manylora
spec:
  selector:
    matchLabels: {app: manylora-replica}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: manylora-picker
    port: {number: 9002}
    failureMode: FailClose
