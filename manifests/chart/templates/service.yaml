apiVersion: v1
kind: Service
metadata:
  name: rampgate
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "rampgate.selector" . }}
spec:
  selector: {{ include "rampgate.selector" . }}
  ports:
  - {name: admin, port: 8081, targetPort: admin}
