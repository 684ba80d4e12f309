{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "penstock.name" . }}
  labels:
    {{- include "penstock.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "penstock.selector" . | nindent 6 }}
      app.kubernetes.io/component: nodes
  endpoints:
    - port: http
      interval: {{ quote .Values.serviceMonitor.interval }}
      # The alert rules take each job whose name begins with "penstock" for one cluster.
      relabelings:
        - {action: replace, targetLabel: job, replacement: "penstock/{{ .Release.Namespace }}/{{ .Release.Name }}"}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
{{- end }}
