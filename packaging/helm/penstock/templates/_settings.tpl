{{/* The settings that all nodes share, as YAML. */}}
{{- define "penstock.sharedSettings" -}}
{{- $protocol := printf "%s%s" (ternary "" "SASL_" (empty .Values.sasl.secretName)) (ternary "PLAINTEXT" "SSL" (empty .Values.tls.secretName)) -}}
{{- if and .Values.external.enabled (ne $protocol "SASL_SSL") (not .Values.external.allowInsecure) -}}
{{- fail "external.enabled needs tls.secretName and sasl.secretName, or else external.allowInsecure" -}}
{{- end -}}
controller.quorum.voters: {{ include "penstock.voters" . | quote }}
controller.listener.names: CONTROLLER
inter.broker.listener.name: INTERNAL
listener.security.protocol.map: INTERNAL:{{ $protocol }},CONTROLLER:{{ $protocol }},EXTERNAL:{{ $protocol }}
log.dirs: /var/lib/penstock/data
http.listener: ":9644"
config.providers: env
config.providers.env.class: org.apache.kafka.common.config.provider.EnvVarConfigProvider
{{- if .Values.tls.secretName }}
ssl.certificate.location: /etc/penstock/tls/tls.crt
ssl.key.location: /etc/penstock/tls/tls.key
ssl.truststore.location: /etc/penstock/tls/ca.crt
{{- end }}
{{- with .Values.sasl }}
{{- if .secretName }}
sasl.enabled.mechanisms: SCRAM-SHA-512
sasl.jaas.config: org.apache.kafka.common.security.scram.ScramLoginModule required username="{{ .nodeUser }}" password="${env:NODE_PASSWORD}";
authorizer.class.name: org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users: User:{{ concat (list .nodeUser .adminUser) .superUsers | uniq | join ";User:" }}
{{- end }}
{{- end }}
{{- end -}}

{{/* One pod's own settings, as YAML. It takes the chart's root, and the pod's role, index and node id. */}}
{{- define "penstock.podSettings" -}}
{{- $values := .root.Values -}}
{{- $host := printf "%s-%s-%d.%s" (include "penstock.name" .root) .role .index (include "penstock.domain" .root) -}}
{{- $roles := list -}}
{{- $bound := list -}}
{{- $advertised := list -}}
{{- if eq .role "broker" -}}
  {{- $roles = append $roles "broker" -}}
  {{- $bound = append $bound "INTERNAL://:9092" -}}
  {{- $advertised = append $advertised (printf "INTERNAL://%s:9092" $host) -}}
  {{- with $values.external -}}
  {{- if .enabled -}}
    {{- $isNodePort := eq .type "NodePort" -}}
    {{- if not (or $isNodePort (contains "{id}" .host)) -}}
      {{- fail "with a LoadBalancer, external.host must give each broker a name, such as kafka-{id}.example.com" -}}
    {{- end -}}
    {{- $outside := .host | default "${env:HOST_IP}" | replace "{id}" (toString $.id) -}}
    {{- $bound = append $bound "EXTERNAL://:9094" -}}
    {{- $advertised = append $advertised (printf "EXTERNAL://%s:%d" $outside (ternary (add .firstNodePort $.index) 9094 $isNodePort)) -}}
  {{- end -}}
  {{- end -}}
{{- end -}}
{{- if or (eq .role "controller") (and (not $values.controllers.dedicated) (lt .index (int $values.controllers.replicas))) -}}
  {{- $roles = append $roles "controller" -}}
  {{- $bound = append $bound "CONTROLLER://:9093" -}}
  {{- $advertised = append $advertised (printf "CONTROLLER://%s:9093" $host) -}}
{{- end -}}
node.id: {{ .id }}
process.roles: {{ join "," $roles }}
listeners: {{ join "," $bound }}
advertised.listeners: {{ join "," $advertised }}
broker.rack: ${env:ZONE}
{{- end -}}

{{/* A value as a properties file has it. Helm would print a large number with an exponent. */}}
{{- define "penstock.propertyValue" -}}
{{- if kindIs "slice" . -}}
{{ join "," . }}
{{- else if and (kindIs "float64" .) (or (ge . 9e15) (le . -9e15)) -}}
{{ fail "a number in settings is too large for Helm to keep its digits: put it in quotes" }}
{{- else if and (kindIs "float64" .) (eq . (floor .)) -}}
{{ int64 . }}
{{- else -}}
{{ toString . | replace "\\" "\\\\" | replace "\n" "\\n" | replace "\r" "\\r" }}
{{- end -}}
{{- end -}}
