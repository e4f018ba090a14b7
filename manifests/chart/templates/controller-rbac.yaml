apiVersion: v1
kind: ServiceAccount
metadata:
  name: rampgate-controller
  namespace: {{ .Release.Namespace | quote }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rampgate-controller
rules:
- apiGroups: [rampgate.dev]
  resources: [rolloutpolicies, clusterrolloutpolicies]
  verbs: [list, watch]
- apiGroups: [rampgate.dev]
  resources: [modelrollouts]
  verbs: [get, list, watch, patch] # The patch is of the finalizer.
- apiGroups: [rampgate.dev]
  resources: [modelrollouts/status]
  verbs: [update, patch]
- apiGroups: [rampgate.dev] # Held only in order to grant it to routers.
  resources: [modelrollouts/evidence]
  verbs: [create]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]

# Checking who calls the admin API.
- apiGroups: [authentication.k8s.io]
  resources: [tokenreviews]
  verbs: [create]
- apiGroups: [authorization.k8s.io]
  resources: [subjectaccessreviews]
  verbs: [create]
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests]
  verbs: [get]

# Workloads. For another kind, bind a role like these rules to the same account.
- apiGroups: [apps]
  resources: [deployments, statefulsets]
  verbs: [list, watch]
- apiGroups: [apps]
  resources: [deployments/scale, statefulsets/scale]
  verbs: [patch]
- apiGroups: [serving.kserve.io]
  resources: [inferenceservices]
  verbs: [list, watch]
- apiGroups: [autoscaling]
  resources: [horizontalpodautoscalers]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch]
- apiGroups: [""] # For those that are stopping, and the reason why one does not start.
  resources: [pods]
  verbs: [list]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]

# For rollouts with spec.traffic.
- apiGroups: [gateway.networking.k8s.io]
  resources: [httproutes, grpcroutes]
  verbs: [get, list, watch, patch]
{{- if .Values.rbac.createPods }}
---
# Routers and revisions. Admission keeps these writes to objects that are labelled as a rollout's.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rampgate-controller-routers
rules:
- apiGroups: [""]
  resources: [services, serviceaccounts]
  verbs: [get, create, patch, delete]
- apiGroups: [""] # A revision has its own copies, which never change.
  resources: [configmaps]
  verbs: [get, list, watch, create, delete]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, create, patch, delete]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, rolebindings]
  verbs: [get, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, create, patch, delete]
- apiGroups: [autoscaling]
  resources: [horizontalpodautoscalers]
  verbs: [get, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: rampgate-controller-routers
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rampgate-controller-routers}
subjects:
- {kind: ServiceAccount, name: rampgate-controller, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rampgate-controller
  namespace: {{ .Release.Namespace | quote }}
rules:
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [rampgate]
  verbs: [get, update, patch]
- apiGroups: [""] # Routers run the image that the controller finds in its own pod.
  resources: [pods]
  verbs: [get]
---
# Commands find the controller's namespace in this binding, so it must keep its name.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: rampgate-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rampgate-controller}
subjects:
- {kind: ServiceAccount, name: rampgate-controller, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rampgate-controller
  namespace: {{ .Release.Namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: rampgate-controller}
subjects:
- {kind: ServiceAccount, name: rampgate-controller, namespace: {{ .Release.Namespace | quote }}}
