{{- $name := include "penstock.name" . }}
# The pods' names, which must resolve before the pods are ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-nodes
  labels:
    {{- include "penstock.labels" . | nindent 4 }}
    app.kubernetes.io/component: nodes
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "penstock.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 9644, targetPort: http}
---
# The bootstrap address of clients inside Kubernetes.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels:
    {{- include "penstock.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "penstock.selector" . | nindent 4 }}
    app.kubernetes.io/component: broker
  ports:
    - {name: kafka, port: 9092, targetPort: kafka}
{{- with .Values.external }}
{{- range $id := until (ternary (int $.Values.brokers.replicas) 0 .enabled) }}
---
# A broker may lead partitions before it is ready, so its own address is always published.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-external-{{ $id }}
  labels:
    {{- include "penstock.labels" $ | nindent 4 }}
  annotations: {{ toJson $.Values.external.annotations | replace "{id}" (toString $id) }}
spec:
  type: {{ $.Values.external.type }}
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: {{ $name }}-broker-{{ $id }}
  ports:
    - name: external
      port: 9094
      targetPort: external
      {{- if eq $.Values.external.type "NodePort" }}
      nodePort: {{ add $.Values.external.firstNodePort $id }}
      {{- end }}
{{- end }}
{{- end }}
