apiVersion: apps/v1
kind: Deployment
metadata:
  name: rampgate-controller
  namespace: rampgate-system
  labels: {app.kubernetes.io/name: rampgate, app.kubernetes.io/component: controller}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: rampgate, app.kubernetes.io/component: controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rampgate, app.kubernetes.io/component: controller}
    spec:
      serviceAccountName: rampgate-controller
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true # As the image's user, or as any that the cluster picks.
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: controller
        image: rampgate:0.1.0
        args: [controller, "--admin=[::]:8081", --config=/etc/rampgate/config.yaml]
        envFrom: # The credentials that the configuration names.
        - secretRef: {name: rampgate-secrets, optional: true}
        env:
        - name: POD_NAME
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        ports:
        - {name: admin, containerPort: 8081}
        startupProbe:
          httpGet: {path: /healthz, port: admin}
          periodSeconds: 2
          timeoutSeconds: 2
          failureThreshold: 150
        readinessProbe:
          httpGet: {path: /readyz, port: admin}
          periodSeconds: 5
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {path: /healthz, port: admin}
          timeoutSeconds: 5
          failureThreshold: 6
        resources:
          requests: {cpu: 200m, memory: 384Mi}
          limits: {memory: 1Gi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: config, mountPath: /etc/rampgate, readOnly: true}
      volumes:
      - {name: tmp, emptyDir: {}}
      - {name: config, configMap: {name: rampgate-config}}
---
apiVersion: v1
kind: Service
metadata:
  name: rampgate
  namespace: rampgate-system
  labels: {app.kubernetes.io/name: rampgate, app.kubernetes.io/component: controller}
spec:
  selector: {app.kubernetes.io/name: rampgate, app.kubernetes.io/component: controller}
  ports:
  - {name: admin, port: 8081, targetPort: admin}
