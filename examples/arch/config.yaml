# For `berth arch --config`. Every field but apiVersion is optional.
apiVersion: kube-berth.io/v1alpha1
kind: ArchConfig

# Added to every pod as preferred node affinity, with a weight from 1 to 100.
preferences:
  - architecture: arm64
    weight: 50

# Required of a pod that has an unreadable image, unless one of its other images rules it out.
fallbackArchitecture: amd64

# Tolerate KEY=ARCHITECTURE:NoSchedule for each architecture that all of a pod's images support.
tolerateTaints:
  - kubernetes.io/arch

# The namespaces to serve. This is the default.
namespaceSelector:
  matchExpressions:
    - key: multiarch.openshift.io/exclude-pod-placement
      operator: DoesNotExist
