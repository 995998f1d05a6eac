# A small cluster with amd64 and arm64 nodes in three zones: the fields that matter of
#   kubectl get nodes,pods,deployments,replicasets,daemonsets,statefulsets,poddisruptionbudgets -A -o yaml
apiVersion: v1
kind: List
items:
- apiVersion: v1
  kind: Node
  metadata:
    name: control-plane
    uid: node-control-plane
    labels:
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: control-plane
      kubernetes.io/os: linux
      node-role.kubernetes.io/control-plane: ""
      topology.kubernetes.io/zone: eu-west-1a
  spec:
    taints: [{key: node-role.kubernetes.io/control-plane, effect: NoSchedule}]
  status:
    allocatable: {cpu: "2", memory: 8Gi, pods: "58"}
- apiVersion: v1
  kind: Node
  metadata:
    name: x86-a
    uid: node-x86-a
    labels:
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: x86-a
      kubernetes.io/os: linux
      eks.amazonaws.com/nodegroup: x86
      topology.kubernetes.io/zone: eu-west-1a
  status:
    allocatable: {cpu: "3920m", memory: 15Gi, pods: "58"}
- apiVersion: v1
  kind: Node
  metadata:
    name: x86-b
    uid: node-x86-b
    labels:
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: x86-b
      kubernetes.io/os: linux
      eks.amazonaws.com/nodegroup: x86
      topology.kubernetes.io/zone: eu-west-1b
  status:
    allocatable: {cpu: "3920m", memory: 15Gi, pods: "58"}
- apiVersion: v1
  kind: Node
  metadata:
    name: x86-c
    uid: node-x86-c
    labels:
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: x86-c
      kubernetes.io/os: linux
      eks.amazonaws.com/nodegroup: x86
      topology.kubernetes.io/zone: eu-west-1c
  status:
    allocatable: {cpu: "3920m", memory: 15Gi, pods: "58"}
- apiVersion: v1
  kind: Node
  metadata:
    name: arm-a
    uid: node-arm-a
    labels:
      kubernetes.io/arch: arm64
      kubernetes.io/hostname: arm-a
      kubernetes.io/os: linux
      eks.amazonaws.com/nodegroup: arm
      topology.kubernetes.io/zone: eu-west-1a
  status:
    allocatable: {cpu: "7910m", memory: 30Gi, pods: "58"}
- apiVersion: v1
  kind: Node
  metadata:
    name: arm-b
    uid: node-arm-b
    labels:
      kubernetes.io/arch: arm64
      kubernetes.io/hostname: arm-b
      kubernetes.io/os: linux
      eks.amazonaws.com/nodegroup: arm
      topology.kubernetes.io/zone: eu-west-1b
  status:
    allocatable: {cpu: "7910m", memory: 30Gi, pods: "58"}
- apiVersion: v1
  kind: Node
  metadata:
    name: arm-c
    uid: node-arm-c
    labels:
      kubernetes.io/arch: arm64
      kubernetes.io/hostname: arm-c
      kubernetes.io/os: linux
      eks.amazonaws.com/nodegroup: arm
      topology.kubernetes.io/zone: eu-west-1c
  status:
    allocatable: {cpu: "7910m", memory: 30Gi, pods: "58"}
- apiVersion: apps/v1
  kind: DaemonSet
  metadata:
    name: log-agent
    namespace: kube-system
    uid: daemonset-log-agent
  spec:
    selector: {matchLabels: {app: log-agent}}
    template:
      metadata: {labels: {app: log-agent}}
      spec:
        containers:
        - {name: log-agent, image: 'registry.example/log-agent:1.8', resources: {requests: {cpu: 100m, memory: 200Mi}}}
        tolerations: [{operator: Exists}]
- apiVersion: v1
  kind: Pod
  metadata:
    name: log-agent-x4k2p
    namespace: kube-system
    uid: pod-log-agent-0
    labels: {app: log-agent}
    ownerReferences: [{apiVersion: apps/v1, kind: DaemonSet, name: log-agent, uid: daemonset-log-agent, controller: true}]
  spec:
    nodeName: control-plane
    containers:
    - {name: log-agent, image: 'registry.example/log-agent:1.8', resources: {requests: {cpu: 100m, memory: 200Mi}}}
    tolerations: [{operator: Exists}]
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata:
    name: log-agent-9wqzt
    namespace: kube-system
    uid: pod-log-agent-1
    labels: {app: log-agent}
    ownerReferences: [{apiVersion: apps/v1, kind: DaemonSet, name: log-agent, uid: daemonset-log-agent, controller: true}]
  spec:
    nodeName: x86-a
    containers:
    - {name: log-agent, image: 'registry.example/log-agent:1.8', resources: {requests: {cpu: 100m, memory: 200Mi}}}
    tolerations: [{operator: Exists}]
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata:
    name: log-agent-m7d5r
    namespace: kube-system
    uid: pod-log-agent-2
    labels: {app: log-agent}
    ownerReferences: [{apiVersion: apps/v1, kind: DaemonSet, name: log-agent, uid: daemonset-log-agent, controller: true}]
  spec:
    nodeName: x86-b
    containers:
    - {name: log-agent, image: 'registry.example/log-agent:1.8', resources: {requests: {cpu: 100m, memory: 200Mi}}}
    tolerations: [{operator: Exists}]
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata:
    name: log-agent-b2hn8
    namespace: kube-system
    uid: pod-log-agent-3
    labels: {app: log-agent}
    ownerReferences: [{apiVersion: apps/v1, kind: DaemonSet, name: log-agent, uid: daemonset-log-agent, controller: true}]
  spec:
    nodeName: x86-c
    containers:
    - {name: log-agent, image: 'registry.example/log-agent:1.8', resources: {requests: {cpu: 100m, memory: 200Mi}}}
    tolerations: [{operator: Exists}]
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata:
    name: log-agent-t6vlc
    namespace: kube-system
    uid: pod-log-agent-4
    labels: {app: log-agent}
    ownerReferences: [{apiVersion: apps/v1, kind: DaemonSet, name: log-agent, uid: daemonset-log-agent, controller: true}]
  spec:
    nodeName: arm-a
    containers:
    - {name: log-agent, image: 'registry.example/log-agent:1.8', resources: {requests: {cpu: 100m, memory: 200Mi}}}
    tolerations: [{operator: Exists}]
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata:
    name: log-agent-f8j4s
    namespace: kube-system
    uid: pod-log-agent-5
    labels: {app: log-agent}
    ownerReferences: [{apiVersion: apps/v1, kind: DaemonSet, name: log-agent, uid: daemonset-log-agent, controller: true}]
  spec:
    nodeName: arm-b
    containers:
    - {name: log-agent, image: 'registry.example/log-agent:1.8', resources: {requests: {cpu: 100m, memory: 200Mi}}}
    tolerations: [{operator: Exists}]
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata:
    name: log-agent-q5g9w
    namespace: kube-system
    uid: pod-log-agent-6
    labels: {app: log-agent}
    ownerReferences: [{apiVersion: apps/v1, kind: DaemonSet, name: log-agent, uid: daemonset-log-agent, controller: true}]
  spec:
    nodeName: arm-c
    containers:
    - {name: log-agent, image: 'registry.example/log-agent:1.8', resources: {requests: {cpu: 100m, memory: 200Mi}}}
    tolerations: [{operator: Exists}]
  status: {phase: Running}
- apiVersion: apps/v1
  kind: StatefulSet
  metadata:
    name: postgres
    namespace: shop
    uid: statefulset-postgres
  spec:
    replicas: 3
    selector: {matchLabels: {app: postgres}}
    template:
      metadata: {labels: {app: postgres}}
      spec:
        containers:
        - {name: postgres, image: 'registry.example/postgres:1.8', resources: {requests: {cpu: 1500m, memory: 6Gi}}}
        nodeSelector: {kubernetes.io/arch: amd64}
        affinity:
          podAntiAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
            - {labelSelector: {matchLabels: {app: postgres}}, topologyKey: topology.kubernetes.io/zone}
- apiVersion: v1
  kind: Pod
  metadata:
    name: postgres-0
    namespace: shop
    uid: pod-postgres-0
    labels: {app: postgres}
    ownerReferences: [{apiVersion: apps/v1, kind: StatefulSet, name: postgres, uid: statefulset-postgres, controller: true}]
  spec:
    nodeName: x86-a
    containers:
    - {name: postgres, image: 'registry.example/postgres:1.8', resources: {requests: {cpu: 1500m, memory: 6Gi}}}
    nodeSelector: {kubernetes.io/arch: amd64}
    affinity:
      podAntiAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
        - {labelSelector: {matchLabels: {app: postgres}}, topologyKey: topology.kubernetes.io/zone}
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata:
    name: postgres-1
    namespace: shop
    uid: pod-postgres-1
    labels: {app: postgres}
    ownerReferences: [{apiVersion: apps/v1, kind: StatefulSet, name: postgres, uid: statefulset-postgres, controller: true}]
  spec:
    nodeName: x86-b
    containers:
    - {name: postgres, image: 'registry.example/postgres:1.8', resources: {requests: {cpu: 1500m, memory: 6Gi}}}
    nodeSelector: {kubernetes.io/arch: amd64}
    affinity:
      podAntiAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
        - {labelSelector: {matchLabels: {app: postgres}}, topologyKey: topology.kubernetes.io/zone}
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata:
    name: postgres-2
    namespace: shop
    uid: pod-postgres-2
    labels: {app: postgres}
    ownerReferences: [{apiVersion: apps/v1, kind: StatefulSet, name: postgres, uid: statefulset-postgres, controller: true}]
  spec:
    nodeName: x86-c
    containers:
    - {name: postgres, image: 'registry.example/postgres:1.8', resources: {requests: {cpu: 1500m, memory: 6Gi}}}
    nodeSelector: {kubernetes.io/arch: amd64}
    affinity:
      podAntiAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
        - {labelSelector: {matchLabels: {app: postgres}}, topologyKey: topology.kubernetes.io/zone}
  status: {phase: Running}
- apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: gateway
    namespace: shop
    uid: deployment-gateway
  spec:
    replicas: 3
    selector: {matchLabels: {app: gateway}}
    template:
      metadata: {labels: {app: gateway}}
      spec:
        containers:
        - {name: gateway, image: 'registry.example/gateway:1.8', resources: {requests: {cpu: 500m, memory: 512Mi}}}
        nodeSelector: {kubernetes.io/arch: arm64}
        affinity:
          podAntiAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
            - {labelSelector: {matchLabels: {app: gateway}}, topologyKey: kubernetes.io/hostname}
- apiVersion: apps/v1
  kind: ReplicaSet
  metadata:
    name: gateway-7c9f6b58d4
    namespace: shop
    uid: replicaset-gateway
    ownerReferences: [{apiVersion: apps/v1, kind: Deployment, name: gateway, uid: deployment-gateway, controller: true}]
  spec:
    replicas: 3
    selector: {matchLabels: {app: gateway, pod-template-hash: 7c9f6b58d4}}
    template:
      metadata: {labels: {app: gateway, pod-template-hash: 7c9f6b58d4}}
      spec:
        containers:
        - {name: gateway, image: 'registry.example/gateway:1.8', resources: {requests: {cpu: 500m, memory: 512Mi}}}
        nodeSelector: {kubernetes.io/arch: arm64}
        affinity:
          podAntiAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
            - {labelSelector: {matchLabels: {app: gateway}}, topologyKey: kubernetes.io/hostname}
- apiVersion: v1
  kind: Pod
  metadata:
    name: gateway-7c9f6b58d4-x4k2p
    namespace: shop
    uid: pod-gateway-0
    labels: {app: gateway, pod-template-hash: 7c9f6b58d4}
    ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: gateway-7c9f6b58d4, uid: replicaset-gateway, controller: true}]
  spec:
    nodeName: arm-a
    containers:
    - {name: gateway, image: 'registry.example/gateway:1.8', resources: {requests: {cpu: 500m, memory: 512Mi}}}
    nodeSelector: {kubernetes.io/arch: arm64}
    affinity:
      podAntiAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
        - {labelSelector: {matchLabels: {app: gateway}}, topologyKey: kubernetes.io/hostname}
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata:
    name: gateway-7c9f6b58d4-9wqzt
    namespace: shop
    uid: pod-gateway-1
    labels: {app: gateway, pod-template-hash: 7c9f6b58d4}
    ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: gateway-7c9f6b58d4, uid: replicaset-gateway, controller: true}]
  spec:
    nodeName: arm-b
    containers:
    - {name: gateway, image: 'registry.example/gateway:1.8', resources: {requests: {cpu: 500m, memory: 512Mi}}}
    nodeSelector: {kubernetes.io/arch: arm64}
    affinity:
      podAntiAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
        - {labelSelector: {matchLabels: {app: gateway}}, topologyKey: kubernetes.io/hostname}
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata:
    name: gateway-7c9f6b58d4-m7d5r
    namespace: shop
    uid: pod-gateway-2
    labels: {app: gateway, pod-template-hash: 7c9f6b58d4}
    ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: gateway-7c9f6b58d4, uid: replicaset-gateway, controller: true}]
  spec:
    nodeName: arm-c
    containers:
    - {name: gateway, image: 'registry.example/gateway:1.8', resources: {requests: {cpu: 500m, memory: 512Mi}}}
    nodeSelector: {kubernetes.io/arch: arm64}
    affinity:
      podAntiAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
        - {labelSelector: {matchLabels: {app: gateway}}, topologyKey: kubernetes.io/hostname}
  status: {phase: Running}
- apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: search
    namespace: shop
    uid: deployment-search
  spec:
    replicas: 2
    selector: {matchLabels: {app: search}}
    template:
      metadata: {labels: {app: search}}
      spec:
        containers:
        - {name: search, image: 'registry.example/search:1.8', resources: {requests: {cpu: "2", memory: 8Gi}}}
- apiVersion: apps/v1
  kind: ReplicaSet
  metadata:
    name: search-7c9f6b58d4
    namespace: shop
    uid: replicaset-search
    ownerReferences: [{apiVersion: apps/v1, kind: Deployment, name: search, uid: deployment-search, controller: true}]
  spec:
    replicas: 2
    selector: {matchLabels: {app: search, pod-template-hash: 7c9f6b58d4}}
    template:
      metadata: {labels: {app: search, pod-template-hash: 7c9f6b58d4}}
      spec:
        containers:
        - {name: search, image: 'registry.example/search:1.8', resources: {requests: {cpu: "2", memory: 8Gi}}}
- apiVersion: v1
  kind: Pod
  metadata:
    name: search-7c9f6b58d4-x4k2p
    namespace: shop
    uid: pod-search-0
    labels: {app: search, pod-template-hash: 7c9f6b58d4}
    ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: search-7c9f6b58d4, uid: replicaset-search, controller: true}]
  spec:
    nodeName: arm-a
    containers:
    - {name: search, image: 'registry.example/search:1.8', resources: {requests: {cpu: "2", memory: 8Gi}}}
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata:
    name: search-7c9f6b58d4-9wqzt
    namespace: shop
    uid: pod-search-1
    labels: {app: search, pod-template-hash: 7c9f6b58d4}
    ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: search-7c9f6b58d4, uid: replicaset-search, controller: true}]
  spec:
    nodeName: arm-b
    containers:
    - {name: search, image: 'registry.example/search:1.8', resources: {requests: {cpu: "2", memory: 8Gi}}}
  status: {phase: Running}
- apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata: {name: postgres, namespace: shop, uid: budget-postgres}
  spec: {maxUnavailable: 1, selector: {matchLabels: {app: postgres}}}
  status: {disruptionsAllowed: 1, currentHealthy: 3, desiredHealthy: 2, expectedPods: 3}
