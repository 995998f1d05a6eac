# Workloads that cannot start on examples/demo/cluster.yaml, for three different causes.
apiVersion: apps/v1
kind: Deployment
metadata: {name: indexer, namespace: shop}
spec:
  replicas: 9
  selector:
    matchLabels: {app: indexer}
  template:
    metadata:
      labels: {app: indexer}
    spec:
      containers:
        - name: main
          image: registry.example/indexer:1.0
          resources:
            requests: {cpu: "12"}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: exporter, namespace: shop}
spec:
  replicas: 3
  selector:
    matchLabels: {app: exporter}
  template:
    metadata:
      labels: {app: exporter}
    spec:
      containers:
        - name: main
          image: registry.example/exporter:1.0
          resources:
            requests: {cpu: "16"}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: ledger, namespace: shop}
spec:
  replicas: 4
  selector:
    matchLabels: {app: ledger}
  template:
    metadata:
      labels: {app: ledger}
    spec:
      nodeSelector: {disk: nvme}
      containers:
        - name: main
          image: registry.example/ledger:1.0
          resources:
            requests: {cpu: 100m}
---
apiVersion: v1
kind: Namespace
metadata: {name: billing}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: compute, namespace: billing}
spec:
  hard: {requests.cpu: "1"}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: invoices, namespace: billing}
spec:
  replicas: 2
  selector:
    matchLabels: {app: invoices}
  template:
    metadata:
      labels: {app: invoices}
    spec:
      containers:
        - name: main
          image: registry.example/invoices:1.0
          resources:
            requests: {cpu: "2"}
