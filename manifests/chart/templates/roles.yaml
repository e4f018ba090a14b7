# Roles for people and applications. Bind one with a RoleBinding in the rollout's namespace.
# The subresources outcomes, captures and labels exist only as rights on the admin API.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rampgate-viewer
  {{- include "rampgate.aggregate" (list . "view") }}
rules:
- apiGroups: [rampgate.dev]
  resources: [modelrollouts, rolloutpolicies]
  verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rampgate-on-call
  {{- include "rampgate.aggregate" (list . "edit") }}
rules:
- apiGroups: [rampgate.dev]
  resources: [modelrollouts, rolloutpolicies]
  verbs: [get, list, watch]
- apiGroups: [rampgate.dev] # Without `update`, admission keeps this to status.commands.
  resources: [modelrollouts/status]
  verbs: [get, patch]
- apiGroups: ["", events.k8s.io] # For `kubectl describe`.
  resources: [events]
  verbs: [list]
- apiGroups: [gateway.networking.k8s.io] # Admission keeps this to the backends of claimed routes.
  resources: [httproutes, grpcroutes]
  verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rampgate-outcome-reporter
  {{- include "rampgate.aggregate" (list . "admin") }}
rules:
- apiGroups: [rampgate.dev]
  resources: [modelrollouts/outcomes]
  verbs: [create]
---
# Reads users' captured requests and answers, and labels a judge's verdicts.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rampgate-reviewer
  {{- include "rampgate.aggregate" (list . "admin") }}
rules:
- apiGroups: [rampgate.dev]
  resources: [modelrollouts, rolloutpolicies]
  verbs: [get, list, watch]
- apiGroups: [rampgate.dev]
  resources: [modelrollouts/captures]
  verbs: [get]
- apiGroups: [rampgate.dev]
  resources: [modelrollouts/labels]
  verbs: [create]
---
# As powerful as creating pods in the namespace: a rollout can send any Secret there to any URL.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rampgate-author
  {{- include "rampgate.aggregate" (list . "edit") }}
rules:
- apiGroups: [rampgate.dev]
  resources: [modelrollouts, rolloutpolicies]
  verbs: [get, list, watch, create, update, patch, delete]
- apiGroups: [rampgate.dev]
  resources: [modelrollouts/scale]
  verbs: [get, update, patch]
---
# For routers that you run yourself. Those that the controller runs get a Role for one rollout.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rampgate-router
  {{- include "rampgate.aggregate" (list . "admin") }}
rules:
- apiGroups: [rampgate.dev]
  resources: [modelrollouts]
  verbs: [list, watch]
- apiGroups: [rampgate.dev]
  resources: [modelrollouts/evidence]
  verbs: [create]
---
# Lets history, report, review and dashboard reach the admin API, which still checks each request.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rampgate-connect
  namespace: {{ .Release.Namespace | quote }}
rules:
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
- apiGroups: [""]
  resources: [pods/portforward]
  verbs: [get, create]
---
# Needed beside rampgate-connect, in a ClusterRoleBinding, by users of client certificates.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rampgate-ticket
rules:
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests]
  verbs: [create]
---
# Everyone may learn which namespace the controller is in, and read the policies that are for all.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rampgate-discovery
rules:
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterrolebindings]
  resourceNames: [rampgate-controller]
  verbs: [get]
- apiGroups: [rampgate.dev]
  resources: [clusterrolloutpolicies]
  verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: rampgate-discovery
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rampgate-discovery}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
