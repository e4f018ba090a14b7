# Teaches Argo CD a ModelRollout's health:
#   kubectl -n argocd patch configmap argocd-cm --patch-file manifests/argocd/health.yaml
data:
  resource.customizations.health.rampgate.dev_ModelRollout: |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the controller"}
    end
    local holds = {}
    for _, condition in ipairs(status.conditions or {}) do
      holds[condition.type] = condition.status == "True"
    end
    local health = "Progressing"
    if status.outage then
      return {status = "Degraded", message = status.outage.message}
    elseif holds.Stalled then
      health = "Degraded"
    elseif status.reason == "Paused" or status.reason == "Vetoed"
        or status.reason == "AwaitingApproval" then
      health = "Suspended"
    elseif holds.Ready and not holds.Reconciling then
      health = "Healthy"
    end
    return {status = health, message = status.message or ""}
