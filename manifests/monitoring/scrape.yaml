# For Prometheus's `scrape_config_files`. With honor_labels, `namespace` stays the rollout's.
scrape_configs:
- job_name: rampgate-controller
  honor_labels: true
  # Without a token the controller gives only totals. It goes to no namespace but the controller's.
  authorization:
    credentials_file: /var/run/secrets/rampgate/token
  kubernetes_sd_configs:
  - role: pod
    namespaces: {names: [rampgate-system]}
    selectors:
    - {role: pod, label: "app.kubernetes.io/name=rampgate,app.kubernetes.io/component=controller"}
  relabel_configs:
  - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: admin, action: keep}
- job_name: rampgate-router
  honor_labels: true
  kubernetes_sd_configs:
  - role: pod
    selectors:
    - {role: pod, label: "app.kubernetes.io/managed-by=rampgate,rampgate.dev/rollout"}
  relabel_configs:
  - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: "metrics|router-metrics", action: keep}
  # Where the model has a port named `metrics`, routers relay that one.
  - source_labels: [__meta_kubernetes_pod_annotation_rampgate_dev_metrics_port, __meta_kubernetes_pod_container_port_name]
    regex: router-metrics;metrics
    action: drop
  # A tenant's pod must not be able to speak for the controller, and so silence its alerts.
  metric_relabel_configs:
  - {source_labels: [__name__], regex: "rampgate_router_.*", action: keep}
