# For spec.traffic.mode: weights behind an Istio gateway, judged from Datadog's Istio integration.
# It must send its counters as counts, as its OpenMetrics V2 mode does. docs/datadog.md has the rest.
# A gRPC call that fails is an HTTP 200: for gRPC, count by grpc_response_status, as gateway-istio.yaml does.
apiVersion: rampgate.dev/v1alpha1
kind: RolloutPolicy
metadata: {name: gateway-datadog}
spec:
  hypothesis: The new version fails no more often.
  unit: {request: {}}
  guardrails:
  - name: errors
    datadog:
      events: sum:istio.mesh.request.count{reporter:source,destination_service_namespace:{{namespace}},destination_service_name:{{service}},response_code:5*}.as_count()
      total: sum:istio.mesh.request.count{reporter:source,destination_service_namespace:{{namespace}},destination_service_name:{{service}}}.as_count()
    better: lower
    margin: 0.5pp
  stages:
  - canary: {percent: 1, duration: 10m}
  - canary: {percent: 10, duration: 10m}
  - canary: {percent: 50, duration: 30m}
  deadline: 2d
