apiVersion: v1
kind: ConfigMap
metadata:
  name: rampgate-config
  namespace: {{ .Release.Namespace | quote }}
data:
  config.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
