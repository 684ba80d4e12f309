{{- $name := include "penstock.name" . }}
{{- $settings := "/etc/penstock/settings/$(POD_NAME).properties" }}
{{- range $role, $pool := include "penstock.pools" . | fromYaml }}
{{- $selector := printf "%s\napp.kubernetes.io/component: %s" (include "penstock.selector" $) $role }}
{{- $container := include "penstock.container" (dict "root" $ "pool" $pool) }}
{{- $firstPod := include "penstock.podSettings" (dict "root" $ "role" $role "index" 0 "id" $pool.firstId) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-{{ $role }}
  labels:
    {{- include "penstock.labels" $ | nindent 4 }}
spec:
  replicas: {{ int $pool.values.replicas }}
  serviceName: {{ $name }}-nodes
  # No pod is ready before there is a quorum, so all start at once. An update still takes one at a time.
  podManagementPolicy: Parallel
  updateStrategy: {type: RollingUpdate}
  minReadySeconds: 10
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $selector | nindent 8 }}
      annotations:
        # Changed settings roll the pods, and a changed number of brokers does not.
        checksum/settings: {{ list (include "penstock.sharedSettings" $) $firstPod $.Values.settings | toJson | sha256sum | quote }}
        {{- with $.Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      {{- with $.Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      nodeSelector: {{ toJson $pool.values.nodeSelector }}
      tolerations: {{ toJson $pool.values.tolerations }}
      topologySpreadConstraints:
        {{- range $key, $rule := dict "topology.kubernetes.io/zone" $.Values.spread.zones "kubernetes.io/hostname" $.Values.spread.machines }}
        - topologyKey: {{ $key }}
          maxSkew: 1
          whenUnsatisfiable: {{ $rule }}
          labelSelector:
            matchLabels:
              {{- $selector | nindent 14 }}
        {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {{ toJson $.Values.seccompProfile }}
      initContainers:
        - name: format
          {{- $container | nindent 10 }}
          {{- with $.Values.sasl }}
          {{- if .secretName }}
            - name: ADMIN_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ quote .secretName }}, key: {{ quote .adminUser }}}}
          {{- end }}
          command:
            - penstock
            - storage
            - format
            - --config={{ $settings }}
            - --cluster-id={{ include "penstock.clusterId" $ }}
            - --ignore-formatted
            {{- if .secretName }}
            - --add-scram=SCRAM-SHA-512=[name={{ .nodeUser }},password="$(NODE_PASSWORD)"]
            - --add-scram=SCRAM-SHA-512=[name={{ .adminUser }},password="$(ADMIN_PASSWORD)"]
            {{- end }}
          {{- end }}
      containers:
        - name: penstock
          {{- $container | nindent 10 }}
          command: [penstock, start, {{ quote $settings }}]
          ports:
            - {name: controller, containerPort: 9093}
            - {name: http, containerPort: 9644}
            {{- if eq $role "broker" }}
            - {name: kafka, containerPort: 9092}
            {{- if $.Values.external.enabled }}
            - {name: external, containerPort: 9094}
            {{- end }}
            {{- end }}
          # A broker is ready once its replicas are back in the ISR.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
      volumes:
        - name: settings
          configMap: {name: {{ $name }}}
        {{- with $.Values.tls.secretName }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $pool.values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $pool.values.storage.size }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-{{ $role }}
  labels:
    {{- include "penstock.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
{{- end }}
