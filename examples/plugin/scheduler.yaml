apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
profiles:
- schedulerName: berth
  plugins:
    multiPoint:
      enabled: [{name: TeamLimit}]
  pluginConfig:
  - name: TeamLimit
    args: {podsPerNode: 3}
