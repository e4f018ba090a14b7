# For spec.traffic.mode: weights behind an Istio gateway, judged from Istio's standard metrics.
# reporter="source" is the caller's count, which includes requests that never reached a pod.
apiVersion: rampgate.dev/v1alpha1
kind: RolloutPolicy
metadata: {name: gateway-istio}
spec:
  hypothesis: The new version fails no more often, and answers within two seconds.
  unit: {request: {}}
  guardrails:
  - name: errors # The code is 0 where the client gave up waiting.
    prometheus:
      events: istio_requests_total{reporter="source", destination_service_namespace="{{namespace}}", destination_service_name="{{service}}", response_code=~"5..|0"}
      total: istio_requests_total{reporter="source", destination_service_namespace="{{namespace}}", destination_service_name="{{service}}"}
    better: lower
    margin: 0.5pp
  # A gRPC call that fails is an HTTP 200. This leaves out plain HTTP, which has no such status,
  # OK, and the statuses that blame the caller.
  - name: grpc-errors
    prometheus:
      events: istio_requests_total{reporter="source", destination_service_namespace="{{namespace}}", destination_service_name="{{service}}", grpc_response_status!~"|0|1|3|5|6|7|9|10|11|16"}
      total: istio_requests_total{reporter="source", destination_service_namespace="{{namespace}}", destination_service_name="{{service}}"}
    better: lower
    margin: 0.5pp
  - name: p99
    prometheus:
      query: |
        histogram_quantile(0.99, sum by (le) (rate(istio_request_duration_milliseconds_bucket{
          reporter="source", destination_service_namespace="{{namespace}}", destination_service_name="{{service}}"}[5m])))
      max: 2000
    action: hold # An incident that slows both versions breaks a fixed bound too.
  stages:
  - canary: {percent: 1, duration: 10m}
  - canary: {percent: 10, duration: 10m}
  - canary: {percent: 50, duration: 30m}
  deadline: 2d
