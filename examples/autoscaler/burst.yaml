apiVersion: batch/v1
kind: Job
metadata:
  name: render
spec:
  parallelism: 6
  completions: 6
  template:
    metadata:
      annotations:
        kube-berth.io/run-for: 20s # Only the sandbox reads this.
    spec:
      restartPolicy: Never
      nodeSelector:
        kubernetes.io/arch: arm64
      containers:
        - name: render
          image: images.invalid/render:1
          resources:
            requests: {cpu: 3, memory: 4Gi}
