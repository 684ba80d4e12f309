{{- $name := include "penstock.name" . }}
{{- $voters := include "penstock.voters" . }}
{{- with (lookup "v1" "ConfigMap" .Release.Namespace $name).data }}
{{- if ne .voters $voters }}
{{- fail (printf "controllers.replicas, controllers.dedicated and clusterDomain cannot change, since the voters are %s" .voters) }}
{{- end }}
{{- end }}
{{- range $key := list "node.id" "broker.id" "process.roles" "controller.quorum.voters" "log.dirs" "http.listener" }}
{{- if hasKey $.Values.settings $key }}
{{- fail (printf "settings cannot have %s, which the chart sets" $key) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels:
    {{- include "penstock.labels" . | nindent 4 }}
data:
  voters: {{ $voters | quote }}
  {{- range $role, $pool := include "penstock.pools" . | fromYaml }}
  {{- range $index := until (int $pool.values.replicas) }}
  {{- $own := include "penstock.podSettings" (dict "root" $ "role" $role "index" $index "id" (add $pool.firstId $index)) | fromYaml }}
  {{ $name }}-{{ $role }}-{{ $index }}.properties: |
    {{- range $key, $value := mergeOverwrite (include "penstock.sharedSettings" $ | fromYaml) $own $.Values.settings }}
    {{ $key }}={{ include "penstock.propertyValue" $value }}
    {{- end }}
  {{- end }}
  {{- end }}
