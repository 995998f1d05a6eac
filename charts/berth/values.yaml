# Every part is disabled by default. Each can be installed once in a cluster; different parts may come from different
# releases, in different namespaces.

image:
  # Required: no image is published. Build the Dockerfile and push it to your own registry.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# vanilla (also for managed clusters), rke (RKE2) or openshift. On OpenShift, the parts that read images follow the
# cluster's pull secret and certificates, and the patcher needs the Secondary Scheduler Operator's namespace to exist.
platform: vanilla

# Defaults for every part. The same key under a part replaces the value here.
common:
  replicas: 2
  # There is no memory limit, since the need grows with the cluster: see "Sizing" in docs/operations.md.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  serviceAccountAnnotations: {}
  logLevel: info
  logFormat: json
  # Flags that change a part's RBAC rules have values of their own. Use those, so that the chart updates its role.
  extraArgs: []
  env: []
  volumes: []
  volumeMounts: []

# How arch, the extender and the dispatcher read images.
registry:
  # HOST[:PORT] of each registry that may use plain HTTP.
  insecure: []
  # NAMESPACE/NAME of a pull secret that serves every pod.
  globalPullSecret: ""
  # NAMESPACE/NAME of a ConfigMap with a CA certificate for each registry.
  certificates: ""

# A value for a configuration file takes the file's content as YAML, or as UTF-8 text from --set-file.

# Watches the cluster's own scheduler, with a read-only role.
shadow:
  enabled: false
  # That scheduler's KubeSchedulerConfiguration, if it has one.
  config: null
  # Record a PlacementAdvice event on each Pending pod. The role may then write events.
  explainPending: false
  # It takes no Lease, so a second replica would repeat every count and event.
  replicas: 1

scheduler:
  enabled: false
  # A KubeSchedulerConfiguration. The chart chooses the Lease.
  config: null
  # Also serve default-scheduler, under kube-scheduler's Lease. Keep kube-scheduler running as the standby: it schedules
  # Berth's own pods when none of them is up.
  replaceKubeScheduler: false
  gangs:
    # How long a gang waits before it reserves resources as running pods end.
    reserveAfter: 1m
    # Delete the bound members of a gang that stays partly bound this long. 0s never does.
    releaseAfter: 0s
    # How long a gang may reserve nodes that hold a Deployment's or StatefulSet's pods, which seldom end.
    waitForServices: 5m
    # How long a PodGroup's minResources are held for pods that do not exist yet.
    holdMinResources: 2m

arch:
  enabled: false
  # An ArchConfig.
  config: null
  reportOnly: false
  excludeNamespaces: []

autoscaler:
  enabled: false
  # The group file. Required.
  nodeGroups: null
  # aws, clusterapi (in this same cluster) or sandbox.
  cloudProvider: aws
  # A KubeSchedulerConfiguration, if your scheduler has settings or plugins of its own.
  schedulerConfig: null
  # Log each decision. The role is then read-only.
  dryMode: false
  # This is Escalator's Lease, so that the two never act at the same time.
  lease: {namespace: kube-system, name: escalator-leader-elect}

# On the manager cluster. Its workers are Secrets in the release's namespace, or Kueue's MultiKueueClusters.
dispatcher:
  enabled: false
  # Further kinds of job: the `kinds` list of the file for --kinds.
  kinds: []
  inspectImages: false
  # A KubeSchedulerConfiguration, if the workers' scheduler has settings or plugins of its own.
  schedulerConfig: null
  # A node group file for each worker, by name. The nodes that the worker's autoscaler could add then count as capacity.
  workerNodeGroups: {}
  # Set managedBy on jobs in the dispatcher's Kueue queues.
  webhook: false
  # kueue.x-k8s.io/multikueue replaces MultiKueue.
  controllerName: kube-berth.io/dispatcher

# On a worker cluster: only the ServiceAccount berth-worker, for the manager's kubeconfig. It needs no image.
# Its role follows dispatcher.kinds, dispatcher.inspectImages and dispatcher.workerNodeGroups: give the manager's values.
worker:
  enabled: false

# One pod on each control-plane node. With patcher.enabled in the same release, it is installed into kube-scheduler.
extender:
  enabled: false
  # kube-scheduler calls it on the node's loopback, so the namespace must allow privileged pods.
  # Set it to false only for OpenShift's secondary scheduler, which calls the pod's address.
  hostNetwork: true
  port: 8889
  metricsPort: 8890
  schedulerConfig: null
  nodeGroups: null
  nodeSelector: {}
  tolerations: [{operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
          - matchExpressions: [{key: node-role.kubernetes.io/master, operator: Exists}]

# Its agents write to the control-plane hosts, so the namespace must allow privileged pods.
patcher:
  enabled: false
  # Extenders to install besides Berth's: a list in the format of kube-scheduler's `extenders`.
  extenders: null
  # Required on OpenShift 4.10 and later: an image that has /bin/kube-scheduler. See "OpenShift" in docs/patcher.md.
  secondarySchedulerImage: ""
  # Keep it under Helm's own --timeout, which is 5m by default.
  uninstallTimeout: 4m

monitoring:
  # These two need the Prometheus Operator's CRDs.
  serviceMonitor: false
  prometheusRule: false
  # A ConfigMap with the label that Grafana's sidecar looks for.
  dashboard: false
  # For all three, so that your Prometheus selects them.
  labels: {}
