apiVersion: v1
kind: ConfigMap
metadata: {name: prompt}
data:
  text: {{ quote .Values.prompt }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: bot}
spec:
  replicas: {{ .Values.templateReplicas }}
  selector:
    matchLabels: {app: bot}
  template:
    metadata:
      labels: {app: bot}
    spec:
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
      - name: main
        image: {{ .Values.image }}
        command: [python, /code/pod.py, model]
        env:
        - {name: WEIGHTS, value: {{ quote .Values.weights }}}
        - {name: FAILURE_RATE, value: {{ quote .Values.failureRate }}}
        ports:
        - {name: http, containerPort: 8000}
        - {name: second, containerPort: 9090}
        readinessProbe: {tcpSocket: {port: http}, periodSeconds: 1}
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
        volumeMounts:
        - {name: code, mountPath: /code}
        - {name: prompt, mountPath: /prompt}
      volumes:
      - {name: code, configMap: {name: code}}
      - {name: prompt, configMap: {name: prompt}}
---
apiVersion: v1
kind: Service
metadata: {name: bot}
spec:
  {{- if .Values.throughRouters }}
  selector: {app.kubernetes.io/component: router, rampgate.dev/rollout: bot}
  {{- else }}
  selector: {app: bot}
  {{- end }}
  ports:
  - {name: http, port: 80, targetPort: http}
  - {name: second, port: 9090}
