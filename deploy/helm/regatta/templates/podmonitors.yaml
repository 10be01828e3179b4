{{- if .Values.podMonitor.enabled }}
{{- $secret := .Values.podMonitor.secret | default (printf "%s-viewer" .Release.Name) }}
{{- range $component := list "coordinator" "lighthouse" "worker" }}
{{- $self := dict "root" $ "component" $component }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "regatta.metadata" $self | nindent 2 }}
    {{- with $.Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "regatta.selector" $self | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ $.Values.podMonitor.interval }}
      {{- /* The names by which the alerts and dashboards know the three programs. */}}
      relabelings:
        - {action: replace, targetLabel: job, replacement: regatta-{{ $component }}}
      {{- if eq $component "worker" }}
      scheme: http
      {{- else }}
      scheme: https
      tlsConfig:
        serverName: {{ $.Release.Name }}-{{ $component }}
        ca:
          secret: {name: {{ $secret | quote }}, key: ca.crt}
      authorization:
        credentials: {name: {{ $secret | quote }}, key: token}
      {{- end }}
{{- end }}
{{- end }}
