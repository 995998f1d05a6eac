# For `berth patcher apply --extenders` and `berth patcher controller --extenders`.
# Each entry is in the format of `extenders` in a KubeSchedulerConfiguration.

# A storage extender on the host network of each control-plane node.
- urlPrefix: http://127.0.0.1:8889
  filterVerb: filter
  prioritizeVerb: prioritize
  weight: 1
  ignorable: true
  httpTimeout: 15s

# A GPU extender. Only pods that ask for its resource wait for it when it is down.
- urlPrefix: http://127.0.0.1:32766/gpu
  filterVerb: filter
  bindVerb: bind
  nodeCacheCapable: true
  managedResources:
    - name: example.com/gpu-memory
