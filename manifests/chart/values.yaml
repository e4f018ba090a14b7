image:
  repository: rampgate
  tag: "" # Default: the chart's appVersion.
  digest: "" # Such as sha256:..., which outranks the tag.
  pullPolicy: "" # Default: as Kubernetes has it, Always for the tag latest and else IfNotPresent.
# Routers use the same names, so each rollout's namespace needs these Secrets too.
imagePullSecrets: []

# More than one needs PostgreSQL. One decides, and all take evidence and outcomes.
replicas: 1

database:
  # A Secret that holds a PostgreSQL URL. With none, the database is SQLite on a volume.
  existingSecret: ""
  key: url

# SQLite's volume. It outlasts `helm uninstall`.
persistence:
  size: 10Gi
  storageClass: "" # Default: the cluster's.
  existingClaim: ""
  fsGroup: 65532 # Write null on OpenShift, which picks the group itself.

# The controller's configuration: judges, notifiers, prometheus, datadog and dashboardUrl.
config: {}
# The keys of this Secret, if it exists, become the controller's environment.
envSecret: rampgate-secrets
extraEnv: []
extraArgs: []
extraVolumes: []
extraVolumeMounts: []

resources:
  requests: {cpu: 200m, memory: 384Mi}
  limits: {memory: 1Gi}

nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: [] # Default: several replicas are spread over nodes.
priorityClassName: ""
podLabels: {}
podAnnotations: {}
serviceAccount:
  annotations: {}

routers:
  image: "" # Default: the controller's own.
  external: false # You run the routers yourself.

rbac:
  # With false, the controller can create no pod. That needs routers.external, and rules out
  # workloadRef.
  createPods: true
  # Add Rampgate's rights to the cluster's own roles view, edit and admin.
  aggregate: true

crds:
  install: true # They are upgraded with the chart, and outlast `helm uninstall`.

networkPolicy:
  enabled: true

monitoring:
  podMonitors: # For the Prometheus Operator: the controller's pods, and all routers.
    enabled: false
    interval: 30s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  grafanaDashboard: # A ConfigMap for Grafana's sidecar.
    enabled: false
    labels: {grafana_dashboard: "1"}
