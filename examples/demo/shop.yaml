# New workloads that fit the cluster.
apiVersion: apps/v1
kind: Deployment
metadata: {name: storefront, namespace: shop}
spec:
  replicas: 9
  selector: {matchLabels: {app: storefront}}
  template:
    metadata: {labels: {app: storefront}}
    spec:
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: topology.kubernetes.io/zone
        whenUnsatisfiable: DoNotSchedule
        labelSelector: {matchLabels: {app: storefront}}
      containers:
      - name: web
        image: registry.example/storefront:4.2
        resources: {requests: {cpu: 500m, memory: 1Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: checkout, namespace: shop}
spec:
  replicas: 3
  selector: {matchLabels: {app: checkout}}
  template:
    metadata: {labels: {app: checkout}}
    spec:
      nodeSelector: {kubernetes.io/arch: amd64}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
          - labelSelector: {matchLabels: {app: checkout}}
            topologyKey: kubernetes.io/hostname
      containers:
      - name: api
        image: registry.example/checkout:2.0
        resources: {requests: {cpu: 750m, memory: 2Gi}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: thumbnails, namespace: shop}
spec:
  parallelism: 4
  completions: 40
  template:
    spec:
      restartPolicy: Never
      nodeSelector: {kubernetes.io/arch: arm64}
      containers:
      - name: resize
        image: registry.example/thumbnails:1.1
        resources: {requests: {cpu: "1", memory: 1Gi}}
