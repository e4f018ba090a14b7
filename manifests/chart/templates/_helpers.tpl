{{/* Objects have fixed names: a cluster has one Rampgate, and commands find it by them. */}}

{{- define "rampgate.selector" -}}
{app.kubernetes.io/name: rampgate, app.kubernetes.io/component: controller}
{{- end }}

{{- define "rampgate.image" -}}
{{- with .Values.image }}
{{- if .digest }}{{ .repository }}@{{ .digest }}
{{- else }}{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the root and one of view, edit and admin, each of which is part of the next. */}}
{{- define "rampgate.aggregate" -}}
{{- if (first .).Values.rbac.aggregate }}
  labels: {rbac.authorization.k8s.io/aggregate-to-{{ last . }}: "true"}
{{- end }}
{{- end }}
