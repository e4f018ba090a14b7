{{- $postgres := .Values.database.existingSecret }}
{{- $several := gt (int .Values.replicas) 1 }}
{{- if and $several (not $postgres) }}
{{- fail "replicas: more than one needs PostgreSQL; name its Secret in database.existingSecret" }}
{{- end }}
{{- if not (or .Values.rbac.createPods .Values.routers.external) }}
{{- fail "rbac.createPods: without it the controller can run no routers; set routers.external" }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rampgate-controller
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "rampgate.selector" . }}
spec:
  replicas: {{ .Values.replicas }}
  {{- if $postgres }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- else }}
  strategy: {type: Recreate} # One process owns the file. Routers keep their evidence meanwhile.
  {{- end }}
  selector:
    matchLabels: {{ include "rampgate.selector" . }}
  template:
    metadata:
      labels:
        {{- merge (include "rampgate.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- if or .Values.config .Values.podAnnotations }}
      annotations:
        {{- $checksum := dict "checksum/config" (toYaml .Values.config | sha256sum) }}
        {{- merge $checksum .Values.podAnnotations | toYaml | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: rampgate-controller
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true # As the image's user, or as any that the cluster picks.
        seccompProfile: {type: RuntimeDefault}
        {{- if and (not $postgres) .Values.persistence.fsGroup }}
        fsGroup: {{ int .Values.persistence.fsGroup }} # Or a new volume would be root's alone.
        {{- end }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" "topologySpreadConstraints" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if and $several (not .Values.topologySpreadConstraints) }}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {{ include "rampgate.selector" . }}
      {{- end }}
      containers:
      - name: controller
        image: {{ include "rampgate.image" . | quote }}
        {{- with .Values.image.pullPolicy }}
        imagePullPolicy: {{ . }}
        {{- end }}
        args:
        - controller
        - --admin=[::]:8081
        - --config=/etc/rampgate/config.yaml
        {{- if .Values.routers.external }}
        - --external-routers
        {{- end }}
        {{- with .Values.routers.image }}
        - {{ printf "--router-image=%s" . | quote }}
        {{- end }}
        {{- with .Values.extraArgs }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        envFrom: # The credentials that the configuration names.
        - secretRef: {name: {{ .Values.envSecret | quote }}, optional: true}
        env:
        - name: RAMPGATE_DATABASE
          {{- if $postgres }}
          valueFrom:
            secretKeyRef: {name: {{ $postgres | quote }}, key: {{ .Values.database.key | quote }}}
          {{- else }}
          value: sqlite:////data/rampgate.db
          {{- end }}
        - name: POD_NAME
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        {{- with .Values.extraEnv }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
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
        {{- if $postgres }}
        lifecycle:
          preStop: {sleep: {seconds: 5}} # Keeps taking outcomes until the Service forgets the pod.
        {{- end }}
        {{- with .Values.resources }}
        resources:
          {{- toYaml . | nindent 10 }}
        {{- end }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
        {{- if not $postgres }}
        - {name: data, mountPath: /data}
        {{- end }}
        - {name: tmp, mountPath: /tmp}
        - {name: config, mountPath: /etc/rampgate, readOnly: true}
        {{- with .Values.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      volumes:
      {{- if not $postgres }}
      - name: data
        persistentVolumeClaim:
          claimName: {{ .Values.persistence.existingClaim | default "rampgate-data" | quote }}
      {{- end }}
      - {name: tmp, emptyDir: {}}
      - {name: config, configMap: {name: rampgate-config}}
      {{- with .Values.extraVolumes }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
{{- if not (or $postgres .Values.persistence.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rampgate-data
  namespace: {{ .Release.Namespace | quote }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.persistence.size }}}
{{- end }}
{{- if $several }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rampgate-controller
  namespace: {{ .Release.Namespace | quote }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "rampgate.selector" . }}
{{- end }}
