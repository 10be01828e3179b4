{{- $settings := .Values.coordinator }}
{{- $self := dict "root" . "component" "coordinator" "settings" $settings "image" "server" "scheme" "HTTPS" "port" 29520 }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "regatta.metadata" $self | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ .Release.Name }}-coordinator
  {{- /* Otherwise an upgrade could not replace a pod that never became ready. */}}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "regatta.selector" $self | nindent 6 }}
  template:
    metadata:
      {{- include "regatta.podMetadata" $self | nindent 6 }}
    spec:
      {{- include "regatta.pod" $self | nindent 6 }}
      containers:
        - {{- include "regatta.container" $self | nindent 10 }}
          command: [coordinator, serve]
          args:
            - --listen=0.0.0.0:29520
            - --http=0.0.0.0:29521
            - --lighthouse={{ .Values.lighthouse.address | default (printf "%s-lighthouse:29510" .Release.Name) }}
            - --credentials=/etc/regatta/credentials
            - --state-dir=/var/lib/regatta/coordinator
            - --grace={{ int .Values.graceSeconds }}s
            - --log-format={{ .Values.logFormat }}
            {{- if .Values.mutualTls }}
            - --mutual-tls
            {{- end }}
          {{- with $settings.env }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 29520}
            - {name: http, containerPort: 29521}
          volumeMounts:
            - {name: credentials, mountPath: /etc/regatta/credentials, readOnly: true}
            - {name: state, mountPath: /var/lib/regatta}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {{- include "regatta.credentials" (dict "root" . "secret" .Values.serverSecret "holder" "server") | nindent 10 }}
        - {name: tmp, emptyDir: {}}
        {{- with $settings.storage.existingClaim }}
        - {name: state, persistentVolumeClaim: {claimName: {{ . | quote }}}}
        {{- end }}
  {{- if not $settings.storage.existingClaim }}
  volumeClaimTemplates:
    - {{- include "regatta.claim" (dict "storage" $settings.storage) | nindent 6 }}
  {{- end }}
---
{{- /* There is no other pod to turn to, and a coordinator without its lighthouse still runs its jobs. */}}
{{ include "regatta.service" (merge (dict "whileNotReady" true) $self) }}
