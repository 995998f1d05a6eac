# Registers the webhook of a `berth arch` that runs in the namespace `berth`, behind a Service that sends port 443 to
# 9443. Berth makes a certificate for that Service and fills in the caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: berth-arch
webhooks:
  - name: pod-placement-scheduling-gate.multiarch.openshift.io
    clientConfig:
      service:
        namespace: berth
        name: berth-arch
        path: /add-pod-scheduling-gate
    rules:
      - operations: [CREATE]
        apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: [berth, kube-system]
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 5
