{{- define "berth.scheduler.lease" }}
{{- if .Values.scheduler.replaceKubeScheduler }}
{namespace: kube-system, name: kube-scheduler}
{{- else }}
{namespace: {{ quote .Release.Namespace }}, name: berth-scheduler}
{{- end }}
{{- end }}

{{- define "berth.scheduler.rules" }}
{{- include "berth.rules.scheduling" . }}
{{- include "berth.rules.lease" (include "berth.scheduler.lease" . | fromYaml) }}
- {resources: [pods], verbs: [get, delete]}
- {resources: [pods/binding], verbs: [create]}
- {resources: [pods/status, persistentvolumes, persistentvolumeclaims], verbs: [patch]}
- {group: resource.k8s.io, resources: [resourceclaims], verbs: [get, create, patch, update, delete]}
- {group: resource.k8s.io, resources: [resourceclaims/status], verbs: [patch]}
- {group: resource.k8s.io, resources: [resourceclaims/binding], verbs: [patch, update]}
- {resources: [events], verbs: [create, patch]}
{{- end }}

{{- define "berth.scheduler.args" }}
{{- $lease := include "berth.scheduler.lease" . | fromYaml }}
- scheduler
# These flags override the configuration's leaderElection, because the RBAC rules and the standby depend on them.
- --leader-elect
- --lease-namespace={{ $lease.namespace }}
- --lease-name={{ $lease.name }}
{{- with .Values.scheduler.gangs }}
- --gang-reserve-after={{ .reserveAfter }}
- --gang-release-after={{ .releaseAfter }}
- --gang-wait-for-services={{ .waitForServices }}
- --gang-hold-min-resources={{ .holdMinResources }}
{{- end }}
{{- if .Values.scheduler.config }}
- --scheduler-config=/etc/berth/scheduler.yaml
{{- end }}
{{- if .Values.scheduler.replaceKubeScheduler }}
- --replace-kube-scheduler
{{- end }}
{{- end }}

{{- if .Values.scheduler.enabled }}
{{ include "berth.access" (dict "root" . "part" "scheduler" "rules" (include "berth.scheduler.rules" .)) }}
{{ include "berth.workload" (dict "root" . "part" "scheduler" "args" (include "berth.scheduler.args" .)
  "files" (dict "scheduler.yaml" .Values.scheduler.config)) }}
{{- end }}
