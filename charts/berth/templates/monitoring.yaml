{{- $metadata := include "berth.metadata" (dict "root" . "part" "monitoring" "name" .Release.Name "labels" .Values.monitoring.labels) }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- $metadata | nindent 2 }}
spec:
  # Each part's `job` label is its Service's name, berth-PART, which the alerts and the dashboard rely on.
  selector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  endpoints:
    - port: metrics
{{- end }}
{{- if .Values.monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- $metadata | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
{{- $labels := merge (dict "grafana_dashboard" "1") .Values.monitoring.labels }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "berth.metadata" (dict "root" . "part" "monitoring" "name" (print .Release.Name "-dashboard") "labels" $labels) | nindent 2 }}
data:
  berth.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
