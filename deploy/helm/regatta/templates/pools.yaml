{{- range $name, $own := .Values.pools }}
{{- $pool := mergeOverwrite (deepCopy $.Values.worker) (deepCopy $own) }}
{{- /* A volume has one source, so two of them cannot be merged. */}}
{{- if hasKey $own "data" }}
{{- $_ := set $pool "data" $own.data }}
{{- end }}
{{- if $pool.replicas }}
{{- if and $pool.dataPerWorker (not $pool.data) }}
{{- fail (printf "The pool %s has dataPerWorker, but no volume in data." $name) }}
{{- end }}
{{- if eq $pool.device "cuda" }}
{{- $_ := mergeOverwrite $pool.resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
{{- $_ := set $pool "tolerations" (append $pool.tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule")) }}
{{- end }}
{{- $self := dict "root" $ "component" "worker" "pool" $name "settings" $pool "image" $pool.device "scheme" "HTTP" }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "regatta.metadata" $self | nindent 2 }}
spec:
  replicas: {{ int $pool.replicas }}
  serviceName: {{ $.Release.Name }}-worker
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "regatta.selector" $self | nindent 6 }}
  template:
    metadata:
      {{- include "regatta.podMetadata" $self | nindent 6 }}
    spec:
      {{- include "regatta.pod" $self | nindent 6 }}
      {{- with $pool.gpuProducts }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: {{ $pool.gpuLabel | quote }}, operator: In, values: {{ toJson . }}}
      {{- end }}
      containers:
        - {{- include "regatta.container" $self | nindent 10 }}
          command: [worker]
          args:
            - --id=$(POD_NAME)
            - --coordinator={{ $.Release.Name }}-coordinator:29520
            - --credentials=/etc/regatta/credentials
            - --device={{ $pool.device }}
            - --threads=$(POD_CPUS)
            - --data-dir=/data
            - --min-rows={{ int $pool.minRows }}
            - --state-dir=/var/lib/regatta/worker
            - --http=0.0.0.0:29531
            - --public-metrics
            - --grace={{ int $.Values.graceSeconds }}s
            - --log-format={{ $.Values.logFormat }}
            {{- range $key, $value := merge (dict "pool" $name) $pool.labels }}
            - {{ printf "--label=%s=%s" $key $value | quote }}
            {{- end }}
            {{- if $pool.allowTorchScript }}
            - --allow-torchscript
            {{- end }}
            {{- if $pool.lendHubLogin }}
            - --lend-hub-login
            {{- end }}
            {{- if $.Values.mesh.enabled }}
            - --open-mesh
            - --advertise=$(POD_IP)
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: POD_CPUS, valueFrom: {resourceFieldRef: {resource: requests.cpu}}}
            {{- with $pool.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 29531}
          volumeMounts:
            - {name: credentials, mountPath: /etc/regatta/credentials, readOnly: true}
            - {name: state, mountPath: /var/lib/regatta}
            - {name: cache, mountPath: /var/cache/regatta}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- if $pool.data }}
            - name: data
              mountPath: /data
              readOnly: true
              {{- if $pool.dataPerWorker }}
              subPathExpr: $(POD_NAME)
              {{- end }}
            {{- end }}
      volumes:
        - {{- include "regatta.credentials" (dict "root" $ "secret" $pool.secret "holder" "worker") | nindent 10 }}
        - {name: cache, emptyDir: {sizeLimit: {{ $pool.cacheSize }}}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $pool.sharedMemory }}}}
        {{- with $pool.data }}
        - {{ merge (dict "name" "data") . | toJson }}
        {{- end }}
        {{- if not $pool.state.persistent }}
        - {name: state, emptyDir: {sizeLimit: {{ $pool.state.size }}}}
        {{- end }}
  {{- if $pool.state.persistent }}
  volumeClaimTemplates:
    - {{- include "regatta.claim" (dict "storage" $pool.state) | nindent 6 }}
  {{- end }}
{{- end }}
{{- end }}
