# A workload that fits no node.
apiVersion: apps/v1
kind: Deployment
metadata: {name: recommender, namespace: shop}
spec:
  replicas: 2
  selector: {matchLabels: {app: recommender}}
  template:
    metadata: {labels: {app: recommender}}
    spec:
      nodeSelector: {kubernetes.io/arch: amd64}
      containers:
      - name: model
        image: registry.example/recommender:0.9
        resources: {requests: {cpu: 2500m, memory: 4Gi}}
