{{- /* What covers the workers of all pools. */}}
{{- $self := dict "root" . "component" "worker" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "regatta.metadata" $self | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "regatta.selector" $self | nindent 4 }}
  ports:
    - {name: http, port: 29531, targetPort: http}
{{- if .Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "regatta.metadata" $self | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "regatta.selector" $self | nindent 6 }}
{{- end }}
{{- if and .Values.mesh.enabled .Values.mesh.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "regatta.metadata" $self | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "regatta.selector" $self | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "regatta.selector" $self | nindent 14 }}
    - ports:
        - port: 29531
{{- end }}
