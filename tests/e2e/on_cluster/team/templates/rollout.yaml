{{- if .Values.rollout }}
apiVersion: rampgate.dev/v1alpha1
kind: ModelRollout
metadata: {name: bot}
spec:
  clusterPolicy: scenario
  workloadRef: {kind: Deployment, name: bot}
  replicas: 2
  {{- with .Values.maxSurge }}
  maxSurge: {{ . }}
  {{- end }}
  revisionHistoryLimit: 3
  progressDeadline: 45s
  router:
    resources: {requests: {cpu: 50m, memory: 128Mi}}
{{- end }}
