{{- $settings := .Values.lighthouse }}
{{- $self := dict "root" . "component" "lighthouse" "settings" $settings "image" "server" "scheme" "HTTPS" "port" 29510 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "regatta.metadata" $self | nindent 2 }}
spec:
  replicas: 1
  {{- /* Two at once would each see some of the workers. */}}
  strategy:
    type: Recreate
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
          command: [lighthouse]
          args:
            - --listen=0.0.0.0:29510
            - --http=0.0.0.0:29511
            - --credentials=/etc/regatta/credentials
            - --heartbeat-timeout={{ $settings.heartbeatTimeout }}
            - --log-format={{ .Values.logFormat }}
            {{- if .Values.mutualTls }}
            - --mutual-tls
            {{- end }}
          {{- with $settings.env }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 29510}
            - {name: http, containerPort: 29511}
          volumeMounts:
            - {name: credentials, mountPath: /etc/regatta/credentials, readOnly: true}
      volumes:
        - {{- include "regatta.credentials" (dict "root" . "secret" .Values.serverSecret "holder" "server") | nindent 10 }}
---
{{- /* Only a ready pod: one on a lost node stays terminating, beside the one that replaces it. */}}
{{ include "regatta.service" $self }}
