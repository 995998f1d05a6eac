# Create this on the manager. It runs on the first worker in the EU where four such pods fit together.
apiVersion: batch/v1
kind: Job
metadata:
  name: render
  annotations:
    kube-berth.io/cluster-selector: region=eu
spec:
  managedBy: kube-berth.io/dispatcher
  parallelism: 4
  completions: 4
  completionMode: Indexed
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: render
          image: images.invalid/render:1
          resources:
            requests: {cpu: "1", memory: 1Gi}
          env:
            - name: ATTEMPT # Rises each time the job moves, so it can fence the job's own writes.
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['kube-berth.io/attempt']
