{{/* The prefix of every object's name. It leaves room for the hash in a pod's revision label. */}}
{{- define "penstock.name" -}}
{{- $name := ternary .Release.Name (printf "%s-penstock" .Release.Name) (contains "penstock" .Release.Name) -}}
{{- if gt (len $name) 41 }}{{ fail (printf "the name %s has over 41 characters: shorten the release's name" $name) }}{{ end -}}
{{- $name -}}
{{- end -}}

{{- define "penstock.selector" -}}
app.kubernetes.io/name: penstock
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "penstock.labels" -}}
{{ include "penstock.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* The domain under which each pod has its name. */}}
{{- define "penstock.domain" -}}
{{ include "penstock.name" . }}-nodes.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end -}}

{{/*
The StatefulSets, with the node id of each one's first pod. Brokers are all in one, so that a rolling
update takes only one of them down at a time.
*/}}
{{- define "penstock.pools" -}}
broker: {firstId: 0, values: {{ toJson .Values.brokers }}}
{{- if .Values.controllers.dedicated }}
controller: {firstId: 9000, values: {{ toJson .Values.controllers }}}
{{- end }}
{{- end -}}

{{- define "penstock.voters" -}}
{{- $role := ternary "controller" "broker" .Values.controllers.dedicated -}}
{{- $pool := get (include "penstock.pools" . | fromYaml) $role -}}
{{- if lt (int $pool.values.replicas) (int .Values.controllers.replicas) -}}
{{- fail "brokers.replicas must be at least controllers.replicas, unless controllers.dedicated is true" -}}
{{- end -}}
{{- range $index := until (int .Values.controllers.replicas) -}}
{{ if $index }},{{ end }}{{ add $pool.firstId $index }}@{{ include "penstock.name" $ }}-{{ $role }}-{{ $index }}.{{ include "penstock.domain" $ }}:9093
{{- end -}}
{{- end -}}

{{- define "penstock.clusterId" -}}
{{ .Values.clusterId | default (printf "%s/%s" .Release.Namespace .Release.Name | sha256sum | trunc 16 | b64enc | trimSuffix "==") }}
{{- end -}}
