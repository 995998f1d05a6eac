{{- define "berth.dispatcher.rules" }}
{{- $own := dict "namespace" .Release.Namespace "name" "berth-dispatcher" }}
{{- include "berth.rules.lease" $own }}
- {resources: [events], verbs: [create, patch]}
- {resources: [secrets], verbs: [list, watch], namespace: {{ quote .Release.Namespace }}}
- {resources: [configmaps], verbs: [create, patch], namespace: {{ quote .Release.Namespace }}, names: [berth-dispatcher]}
- {group: scheduling.k8s.io, resources: [priorityclasses], verbs: [list, watch]}
{{- range include "berth.jobKinds" . | fromYamlArray }}
- {group: {{ .group }}, resources: [{{ .plural }}], verbs: [get, list, watch, patch]}
- {group: {{ .group }}, resources: [{{ .plural }}/status], verbs: [patch]}
{{- end }}
- group: kueue.x-k8s.io
  resources: [workloads, admissionchecks, multikueueconfigs, multikueueclusters, clusterqueues]
  verbs: [list, watch]
- {group: kueue.x-k8s.io, resources: [workloads/status, admissionchecks/status], verbs: [patch]}
{{- if eq .Values.dispatcher.controllerName "kueue.x-k8s.io/multikueue" }}
- {group: kueue.x-k8s.io, resources: [multikueueclusters/status], verbs: [patch]}
{{- end }}
{{- if .Values.dispatcher.webhook }}
{{- include "berth.rules.webhook" $own }}
- {group: kueue.x-k8s.io, resources: [localqueues], verbs: [list, watch]}
{{- end }}
{{- end }}

{{- define "berth.dispatcher.args" }}
{{- $own := .Values.dispatcher }}
- dispatcher
- {{ print "--controller-name=" $own.controllerName | quote }}
{{- if $own.kinds }}
- --kinds=/etc/berth/kinds.yaml
{{- end }}
{{- if $own.schedulerConfig }}
- --scheduler-config=/etc/berth/scheduler.yaml
{{- end }}
{{- range $worker, $_ := $own.workerNodeGroups }}
- --worker-nodegroups={{ $worker }}=/etc/berth/nodegroups-{{ $worker }}.yaml
{{- end }}
{{- if $own.inspectImages }}
- --inspect-images
{{- include "berth.registryArgs" . }}
{{- end }}
{{- if $own.webhook }}
- --webhook
{{- end }}
{{- end }}

{{- define "berth.dispatcher.webhook" }}
name: managed-by.dispatcher.kube-berth.io
path: /default-managed-by
rules:
  {{- range include "berth.jobKinds" . | fromYamlArray }}
  - {operations: [CREATE], apiGroups: [{{ .group }}], apiVersions: [{{ .version }}], resources: [{{ .plural }}]}
  {{- end }}
namespaceSelector: {}
{{- end }}

{{- define "berth.dispatcher.cleanupRules" }}
- {group: coordination.k8s.io, resources: [leases], verbs: [get], namespace: {{ quote .Release.Namespace }}, names: [berth-dispatcher]}
- {resources: [configmaps], verbs: [get], namespace: {{ quote .Release.Namespace }}, names: [berth-dispatcher]}
{{- range include "berth.jobKinds" . | fromYamlArray }}
- {group: {{ .group }}, resources: [{{ .plural }}], verbs: [list, get, patch]}
{{- end }}
{{- end }}

{{- with .Values.dispatcher }}
{{- if .enabled }}
{{- $files := dict }}
{{- with .kinds }}{{ $_ := set $files "kinds.yaml" (dict "version" 1 "kinds" .) }}{{ end }}
{{- with .schedulerConfig }}{{ $_ := set $files "scheduler.yaml" . }}{{ end }}
{{- range $worker, $groups := .workerNodeGroups }}{{ $_ := set $files (printf "nodegroups-%s.yaml" $worker) $groups }}{{ end }}
{{- $ports := dict "metrics" 8080 }}
{{- if .webhook }}
{{- $_ := set $ports "webhook" 9443 }}
{{ include "berth.webhook" (dict "root" $ "part" "dispatcher" "webhook" (include "berth.dispatcher.webhook" $)) }}
{{- end }}
{{ include "berth.access" (dict "root" $ "part" "dispatcher" "rules" (include "berth.dispatcher.rules" $)) }}
{{ include "berth.workload" (dict "root" $ "part" "dispatcher" "args" (include "berth.dispatcher.args" $)
  "files" $files "ports" $ports) }}
{{- end }}
{{- end }}

{{- /*
A running dispatcher would put its finalizers back. So this comes after its Deployment and its role have gone, and waits
for its Lease to run out.
*/}}
{{- with include "berth.cleanupEvent" (dict "root" . "part" "dispatcher") }}
{{ include "berth.cleanup" (dict "root" $ "part" "dispatcher" "hook" (print "post-" .) "weight" 1 "retries" 2
  "args" (list "dispatcher" "remove-finalizers" "--wait=1m") "rules" (include "berth.dispatcher.cleanupRules" $)) }}
{{- end }}
