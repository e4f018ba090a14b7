"""The revisions of a rollout with `workloadRef`: a Deployment, a Service and ConfigMaps each."""
