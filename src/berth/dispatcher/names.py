"""The names that the dispatcher reads and writes on objects."""

OWN_NAME = "kube-berth.io/dispatcher"
"""A job's `managedBy`, a check's `controllerName`, and the finalizer."""
STOCK_NAME = "kueue.x-k8s.io/multikueue"

# On the manager.
RECORD = "kube-berth.io/dispatch"
CLUSTER_SELECTOR = "kube-berth.io/cluster-selector"
WORKER = "kube-berth.io/worker"
PREFERENCE = "kube-berth.io/preference"

# On a worker. The first three are labels of copies and of their pods.
ORIGIN = "kube-berth.io/origin"
JOB_UID = "kube-berth.io/job-uid"
ATTEMPT = "kube-berth.io/attempt"
STARTED = "kube-berth.io/started"
JOB = "kube-berth.io/job"
"""On a Workload: `jobs.batch/NAME`."""

# Kueue's.
QUEUE_NAME = "kueue.x-k8s.io/queue-name"
PREBUILT_WORKLOAD = "kueue.x-k8s.io/prebuilt-workload-name"
KUEUE_FINALIZER = "kueue.x-k8s.io/resource-in-use"
