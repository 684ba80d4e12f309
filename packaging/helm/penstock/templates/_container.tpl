{{/* What the container that formats a volume and the one that runs the node have in common. */}}
{{- define "penstock.container" -}}
{{- $values := .root.Values -}}
image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
resources: {{ toJson .pool.values.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: data, mountPath: /var/lib/penstock}
  - {name: settings, mountPath: /etc/penstock/settings, readOnly: true}
  {{- if $values.tls.secretName }}
  - {name: tls, mountPath: /etc/penstock/tls, readOnly: true}
  {{- end }}
env:
  - name: POD_NAME
    valueFrom: {fieldRef: {fieldPath: metadata.name}}
  - name: HOST_IP
    valueFrom: {fieldRef: {fieldPath: status.hostIP}}
  # Kubernetes copies this label from a pod's machine, from release 1.35 on.
  - name: ZONE
    valueFrom: {fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}}
  {{- if $values.sasl.secretName }}
  - name: NODE_PASSWORD
    valueFrom: {secretKeyRef: {name: {{ quote $values.sasl.secretName }}, key: {{ quote $values.sasl.nodeUser }}}}
  {{- end }}
{{- end -}}
