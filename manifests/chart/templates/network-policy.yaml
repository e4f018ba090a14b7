{{- if .Values.networkPolicy.enabled }}
# Routers and applications in any namespace call the admin port; nothing outside the cluster does.
# Egress stays open, since the API server's address, the database and notifiers differ by cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rampgate-controller
  namespace: {{ .Release.Namespace | quote }}
spec:
  podSelector:
    matchLabels: {{ include "rampgate.selector" . }}
  policyTypes: [Ingress]
  ingress:
  - from:
    - namespaceSelector: {}
    ports:
    - {port: admin}
{{- end }}
