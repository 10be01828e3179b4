{{/* Except for regatta.labels, each takes a dict in which `root` is the chart's context. */}}

{{- define "regatta.labels" -}}
app.kubernetes.io/name: regatta
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The pods of a `component`, and if given of one `pool`. */}}
{{- define "regatta.selector" -}}
app.kubernetes.io/name: regatta
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .component }}
{{- with .pool }}
regatta/pool: {{ . | quote }}
{{- end }}
{{- end }}

{{- define "regatta.metadata" -}}
{{- $name := printf "%s-%s" .root.Release.Name (.pool | default .component) }}
{{- if gt (len $name) 52 }}
{{- fail (printf "%s is over the 52 characters of a StatefulSet's name. Shorten the release's name or the pool's." $name) }}
{{- end -}}
name: {{ $name }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "regatta.labels" .root | nindent 2 }}
{{- end }}

{{- define "regatta.podMetadata" -}}
labels:
  {{- include "regatta.selector" . | nindent 2 }}
{{- with .settings.podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* What every pod has, given its `settings`. */}}
{{- define "regatta.pod" -}}
automountServiceAccountToken: false
{{- /* The programs read REGATTA_* variables, and a Service called regatta-* would add its own. */}}
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add .root.Values.graceSeconds 5 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
{{- with .root.Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "priorityClassName" "runtimeClassName" }}
{{- with get $.settings $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* What every container has, given its `settings`, its `image` and its probes' `scheme`. */}}
{{- define "regatta.container" -}}
{{- $images := .root.Values.images -}}
name: {{ .component }}
image: {{ printf "%s:%s" (get $images .image) ($images.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $images.pullPolicy }}
resources: {{ toJson .settings.resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
startupProbe:
  httpGet: {path: /healthz, port: http, scheme: {{ .scheme }}}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /healthz, port: http, scheme: {{ .scheme }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: http, scheme: {{ .scheme }}}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}

{{/* Mounted whole: with subPath, a pod would not see the `secret` change. */}}
{{- define "regatta.credentials" -}}
name: credentials
secret:
  secretName: {{ .secret | default (printf "%s-%s" .root.Release.Name .holder) | quote }}
  defaultMode: 288  # 0440, for fsGroup.
{{- end }}

{{- define "regatta.claim" -}}
metadata:
  name: state
spec:
  accessModes: [ReadWriteOnce]
  {{- with .storage.className }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests:
      storage: {{ .storage.size }}
{{- end }}

{{/* A server's Service, with gRPC on `port` and HTTP on the next. With `whileNotReady`, it leads to pods that are not ready too. */}}
{{- define "regatta.service" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "regatta.metadata" . | nindent 2 }}
  {{- with .settings.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .settings.service.type }}
  {{- if .whileNotReady }}
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "regatta.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .port }}, targetPort: grpc, appProtocol: tls}
    - {name: http, port: {{ add1 .port }}, targetPort: http, appProtocol: https}
{{- end }}
