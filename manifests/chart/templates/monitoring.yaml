{{- with .Values.monitoring.podMonitors }}
{{- if .enabled }}
---
# Without a token the controller gives only totals. This account may view rollouts, and no more.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rampgate-metrics
  namespace: {{ $.Release.Namespace | quote }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
metadata:
  name: rampgate-metrics
  namespace: {{ $.Release.Namespace | quote }}
  annotations: {kubernetes.io/service-account.name: rampgate-metrics}
type: kubernetes.io/service-account-token
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: rampgate-metrics
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rampgate-viewer}
subjects:
- {kind: ServiceAccount, name: rampgate-metrics, namespace: {{ $.Release.Namespace | quote }}}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: rampgate-controller
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson .labels }}
spec:
  selector:
    matchLabels: {{ include "rampgate.selector" $ }}
  podMetricsEndpoints:
  - port: admin
    interval: {{ .interval }}
    honorLabels: true # So that `namespace` stays the rollout's.
    authorization:
      credentials: {name: rampgate-metrics, key: token}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: rampgate-router
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson .labels }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels: {app.kubernetes.io/managed-by: rampgate, app.kubernetes.io/component: router}
  podMetricsEndpoints:
  {{- $interval := .interval }}
  {{- range list "metrics" "router-metrics" }}
  - port: {{ . }}
    interval: {{ $interval }}
    honorLabels: true
    # Where the model has a port named `metrics`, routers relay that one.
    relabelings:
    - sourceLabels: [__meta_kubernetes_pod_annotation_rampgate_dev_metrics_port, __meta_kubernetes_pod_container_port_name]
      regex: router-metrics;metrics
      action: drop
    # A tenant's pod must not be able to speak for the controller, and so silence its alerts.
    metricRelabelings:
    - {sourceLabels: [__name__], regex: "rampgate_router_.*", action: keep}
  {{- end }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.prometheusRule }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: rampgate
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson .labels }}
spec:
  {{- $.Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.grafanaDashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: rampgate-grafana
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson .labels }}
data:
  rampgate.json: |
    {{- $.Files.Get "files/grafana.json" | nindent 4 }}
{{- end }}
{{- end }}
