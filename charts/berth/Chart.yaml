apiVersion: v2
name: berth
description: "Decides where Kubernetes pods run: which cluster, architecture and node, and how many nodes"
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.21.0-0"
keywords: [scheduler, autoscaler, multi-arch, multi-cluster]
