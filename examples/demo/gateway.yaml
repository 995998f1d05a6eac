# A new version of a running Deployment. Its end state fits, but its rollout would never finish.
apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway, namespace: shop}
spec:
  selector: {matchLabels: {app: gateway}}
  template:
    metadata: {labels: {app: gateway}}
    spec:
      nodeSelector: {kubernetes.io/arch: arm64}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
          - labelSelector: {matchLabels: {app: gateway}}
            topologyKey: kubernetes.io/hostname
      containers:
      - name: gateway
        image: registry.example/gateway:1.9
        resources: {requests: {cpu: 500m, memory: 512Mi}}
